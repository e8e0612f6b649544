"""The newer families, as edgeattn and as genai's builder write them, beside plain onnxruntime."""

from contextlib import closing
from itertools import pairwise, product

import numpy as np
import onnx
import pytest

import edgeattn
import edgeattn_models
import graphs
import support
from checkpoints import NEWER, write_checkpoint
from edgeattn import graph
from edgeattn.decode.decoder import Decoder
from edgeattn.graph.inspection import manifest_of
from edgeattn.ort.probes import Probe
from edgeattn.ort.verification import PlainSession, verify
from edgeattn.program.fused import Fused
from exports import exactly
from genai_exports import genai_export

IDS = np.random.default_rng(0).integers(3, 250, 40)
FULL, LINEAR, SLIDING = "full_attention", "linear_attention", "sliding_attention"


def plain_logits(path):
    """A token at a time, which also suits a graph that gives only the last token's."""
    probe = Probe(PlainSession(path), graph.fuse_model(path).manifest, {}, 1)
    return np.array([probe.step(IDS[at : at + 1])["logits"].ravel() for at in range(len(IDS))], np.float32)


def assert_runs_whole(path, folder, error):
    folder.mkdir()
    graph.fuse_decoder(path, folder)
    fused, expected = Fused.read(folder), plain_logits(path)
    assert (fused.manifest.obstacle, fused.manifest.left) == (None, ())
    assert fused.manifest.generation.feeds is not None  # so it needs no onnxruntime
    with closing(Decoder(fused, backend="cpu", kv="float32", threads=1, prefill_size=16)) as decoder:
        cache = decoder.manager.new()
        steps = [decoder.forward([(cache, ids)], all_logits=True) for ids in np.split(IDS, [21, 22, 23])]
    assert np.abs(np.concatenate(steps) - expected).max() < error * np.abs(expected).max()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("weights", ["float32", slow("int8"), slow("int4")])
@pytest.mark.parametrize("family", NEWER)
def test_a_converted_family_is_a_whole_program(family, weights, tmp_path):
    (tmp_path / "onnx").mkdir()
    path = edgeattn_models.convert(write_checkpoint(tmp_path, family), tmp_path / "onnx", weights=weights)
    path.write_bytes(exactly(path))
    assert_runs_whole(path, tmp_path / "fused", 1e-4)


def layers(*kinds, **settings):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds), **settings}


def qwen(*kinds, **settings):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    return "qwen3_5_text", layers(*kinds, rope_parameters=rope, **settings)


_FACTORS = {
    "short_factor": [1, 1.5, 2, 2, 3, 3] * 4,
    "long_factor": [2, 3, 4, 5, 6, 7] * 4,
    "type": "longrope",
}
_YARN = {"beta_fast": 8.0, "beta_slow": 1.0, "factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "qwen3_5": qwen(FULL, LINEAR, LINEAR, linear_conv_kernel_dim=3),
    "qwen3_5 with equal heads": qwen(
        LINEAR, LINEAR, FULL, LINEAR, FULL, linear_num_value_heads=2, linear_value_head_dim=32, hidden_size=96
    ),
    "lfm2": ("lfm2", layers(FULL, "conv", "conv", FULL, conv_L_cache=4, hidden_size=128)),
    "lfm2 with bias": ("lfm2", layers("conv", FULL, "conv", conv_bias=True, num_key_value_heads=1)),
    "gemma4": (
        "gemma4_text",
        layers(SLIDING, FULL, SLIDING, FULL)
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 64},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 4}),  # the builder fails on a layer without RoPE
    "phi4-mini": (
        "phi3",
        {"hidden_size": 256, "original_max_position_embeddings": 128, "rope_scaling": _FACTORS},
    ),
    "ministral3": ("ministral3", {"rope_parameters": NEWER["ministral3"]["rope_parameters"] | _YARN}),
    "granite": ("granite", {}),
    "granite 4": ("granitemoehybrid", {}),
}
BUILDS = {
    "fp32": ("fp32", "cpu", []),
    "int4": ("int4", "cpu", []),
    "int4, shared and pruned": (
        "int4",
        "cpu",
        ["shared_embeddings=true", "prune_lm_head=true", "algo_config=rtn"],
    ),
    "fp16": ("fp16", "cpu", []),
    "int4 and fp16, for WebGPU": ("int4", "webgpu", ["fuse_qk_norm_gqa=false"]),
    "fp16, for CUDA": ("fp16", "cuda", ["fuse_qk_norm_gqa=false"]),
}
BROKEN = {("qwen3_5 with equal heads", "fp16")}  # its graph reads a past of layer 0, which has none
QUICK = {("qwen3_5", "fp32"), ("lfm2", "int4")}


@pytest.mark.parametrize(
    ("model", "build"),
    [case if case in QUICK else slow(*case) for case in product(MODELS, BUILDS) if case not in BROKEN],
)
def test_an_export_of_genai_is_a_whole_program_and_verifies(model, build, tmp_path):
    family, settings = MODELS[model]
    tied = "shared" in build or model == "gemma4"
    path = genai_export(tmp_path, family, *BUILDS[build], tie_word_embeddings=tied, **settings)
    assert_runs_whole(path, tmp_path / "fused", 0.05 if "16" in build else 1e-4)
    assert manifest_of(path).obstacle is None
    verdict = verify(path, {}, backend="cpu", threads=1, tokens=20)
    assert verdict.passed and not verdict.left


LAST = f"""
    first = Neg(keep)  end = Constant<value_ints = [{2**63 - 1}]>()  axis = Constant<value_ints = [1]>()
    kept = Slice(hidden, first, end, axis)
"""
KEEPING = {
    "a count": (
        "int64 num_logits_to_keep",
        "one = Constant<value_ints = [1]>()  keep = Reshape(num_logits_to_keep, one)",
    ),
    "a count in a vector": ("int64[1] logits_to_keep", "keep = Identity(logits_to_keep)"),
    "a list": ("int64[n] logits_to_keep", "kept = Gather<axis = 1>(hidden, logits_to_keep)"),
}


def with_input(path, declared, nodes):
    """The nodes make `kept` of `hidden`, which is what the head reads."""
    model, extra = onnx.load(path), graphs.model(f"g ({declared}) => (kept) {{ {nodes} }}").graph
    at, head = next(each for each in enumerate(model.graph.node) if "logits" in each[1].output)
    added = [onnx.helper.make_node("Identity", [head.input[0]], ["hidden"]), *extra.node]
    head.input[0] = "kept"
    for node in reversed(added):
        model.graph.node.insert(at, node)
    model.graph.input.extend(extra.input)
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "kept_tokens"
    onnx.save(model, path)


@pytest.mark.parametrize("form", KEEPING)
def test_a_decoder_that_is_told_which_logits_to_keep_is_still_a_decoder(form, tmp_path):
    (tmp_path / "onnx").mkdir()
    path = edgeattn_models.convert(write_checkpoint(tmp_path, "lfm2"), tmp_path / "onnx", weights="float32")
    declared, nodes = KEEPING[form]
    with_input(path, declared, nodes + LAST * ("count" in form))
    assert_runs_whole(path, tmp_path / "fused", 1e-4)
    assert verify(path, {}, backend="cpu", threads=1, tokens=5).passed


@pytest.mark.parametrize("name", ["genai-lfm2", "genai-qwen3_5"])
def test_a_sample_of_genai_loads_and_gives_its_reference_logits(name):
    if not (folder := support.ROOT.parent / "shared" / "families" / name).is_dir():
        support.missing("the samples of each family are not in ../shared/families")
    reference = np.load(folder / "reference.npz")
    ids, expected = reference["input_ids"][0], reference["logits"][0]
    with edgeattn.load(folder, backend="cpu", kv="float32", threads=1) as model:
        conversation = model.conversation()
        assert model.report.whole_model
        for start, end in pairwise([0, 100, 101, 102, 150]):
            np.testing.assert_allclose(conversation.feed(ids[start:end]), expected[end - 1], atol=1e-3)
