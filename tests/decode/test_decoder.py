"""The Decoder, over every sample export that generates text."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import edgeattn
import exports
from edgeattn.decode.decoder import Decoder
from edgeattn.errors import BadInput
from edgeattn.graph import fuse_decoder
from edgeattn.plugin import SimpleBackend
from edgeattn.plugin.reference import ReferenceBackend
from edgeattn.program.fused import Fused
from exports import Loop, assert_close

IDS = np.random.default_rng(0).integers(3, 250, 100)


def in_onnxruntime(folder):
    """As if the graph had not lowered."""
    return Decoder(replace(Fused.read(folder), lowered=None), backend="cpu")


def open_decoder(folder, name, **options):
    fuse_decoder(exports.path(name), folder)
    return Decoder(
        Fused.read(folder), **{"backend": "cpu", "kv": "float32", "threads": 1, "prefill_size": 16, **options}
    )


@pytest.mark.parametrize("name", exports.DECODERS)
def test_slices_single_tokens_and_batches_give_the_logits_of_one_pass(tmp_path, name):
    decoder = open_decoder(tmp_path, name, prefill_size=64 if "int8" in name else 16)
    plain = Loop(exports.plain(name), name)
    # Activations that are quantized as they go depend on how the tokens are cut into steps.
    cuts = range(40, 45) if "int8" in name else ()
    expected = np.concatenate([plain.step(each[None])[0] for each in np.split(IDS[:45], list(cuts))])
    cache, other = decoder.manager.new(), decoder.manager.new()
    logits = [decoder.forward([(cache, IDS[:40])], all_logits=True)]
    logits += [decoder.forward([(cache, [token])]) for token in IDS[40:44].tolist()]
    assert_close(name, np.concatenate(logits), expected[:44])
    assert_close(name, decoder.forward([(cache, IDS[44:45]), (other, IDS[:40])]), expected[[44, 39]])
    assert (decoder.vocab_size, len(cache), len(other)) == (256, 45, 40)
    assert (decoder.report.fused, len(decoder.report.left)) == ((0, 2) if name == exports.UNFUSED else (2, 0))


@pytest.mark.parametrize(
    "name", ["genai-llama-tied-int4", "optimum-gemma2", "optimum-gpt2", "dynamo-llama-opset23"]
)
def test_no_past_is_fed_and_all_after_the_last_attention_sees_only_the_wanted_rows(tmp_path, name):
    fuse_decoder(exports.path(name), tmp_path)
    graph = onnx.load(tmp_path / "fused.onnx", load_external_data=False).graph
    assert [each.name for each in graph.output] == ["logits"]
    assert not [each.name for each in graph.input if "past" in each.name or "mask" in each.name]
    last = [node for node in graph.node if node.op_type == "FusedAttention"][-1]
    assert [node.input[1] for node in graph.node if last.output[0] in node.input] == ["edgeattn.rows"]


def test_a_failure_in_a_late_slice_undoes_the_early_ones(tmp_path, monkeypatch):
    decoder = open_decoder(tmp_path, "genai011-mistral-fp32")  # its window drops pages on the way
    cache, run = decoder.manager.new(), decoder.executor.run
    decoder.forward([(cache, IDS[:10])])
    expected = decoder.forward([(cache.fork(), IDS[10:])])

    def fail(step, *arguments):
        if step.sequences[0].length == len(IDS):
            raise KeyboardInterrupt
        return run(step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoder.executor, "run", fail)
        decoder.forward([(cache, IDS[10:])])
    assert len(cache) == 10
    np.testing.assert_array_equal(decoder.forward([(cache, IDS[10:])]), expected)


class Faulty(SimpleBackend):
    name = "faulty-for-the-bridge"
    faults = ()

    def attention(self, q, k, v, spec):
        if self.faults:
            self.faults.pop()()
        return ReferenceBackend().attention(q, k, v, spec)


@pytest.fixture(scope="module")
def faulty():
    edgeattn.register(backend := Faulty())
    return backend


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (ctrl_c, KeyboardInterrupt),
        (lambda: bytes(2**60), edgeattn.OutOfMemory),
    ],
)
@pytest.mark.native
def test_what_a_backend_raises_comes_out_as_itself_and_nothing_is_lost(
    tmp_path, faulty, fault, raised, layer
):
    decoder = open_decoder(tmp_path, "genai-llama-fp32", backend=faulty.name)
    cache, handler = decoder.manager.new(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        expected = decoder.forward([(cache.fork(), IDS[:5])])
        faulty.faults = [fault, *[int] * layer]
        with pytest.raises(raised):
            decoder.forward([(cache, IDS[:5])])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(cache) == 0
    np.testing.assert_array_equal(decoder.forward([(cache, IDS[:5])]), expected)


@pytest.mark.native
def test_a_native_backend_runs_with_no_python_for_each_layer(tmp_path, monkeypatch):
    decoder = open_decoder(tmp_path, "genai-llama-fp32")
    monkeypatch.delattr(edgeattn.cache.RuntimeStep, "run")
    assert decoder.forward([(decoder.manager.new(), IDS)]).shape == (1, 256)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([5, 256], "token id 256 is outside"),
        ([-1], "token id -1 is outside"),
        ([], "no tokens"),
        ([1.5], "integers"),
        ([1] * 510, "context is full at 512"),
    ],
)
def test_bad_tokens_are_named_and_change_nothing(tmp_path, tokens, message):
    decoder = open_decoder(tmp_path, "genai-llama-fp32")
    good, bad = decoder.manager.new(), decoder.manager.new()
    decoder.forward([(bad, IDS[:3])])
    with pytest.raises(BadInput, match=message):
        decoder.forward([(good, IDS), (bad, tokens)])
    assert (len(good), len(bad)) == (0, 3)


@pytest.mark.parametrize(
    "name", ["optimum-bert", "optimum-vit", "optimum-whisper-merged", "optimum-t5-decoder"]
)
def test_a_model_that_is_no_text_decoder_is_refused(tmp_path, name):
    with pytest.raises(edgeattn.Unsupported, match="no text decoder"):
        fuse_decoder(exports.path(name), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "refused"), [("optimum-llama", "MiB"), ("optimum-llama-int8", "onnxruntime")]
)
def test_running_needs_no_onnx_and_exhausted_memory_loses_nothing(tmp_path, name, refused):
    script = """
import resource, sys
from pathlib import Path
sys.modules.update(onnx=None, onnx_ir=None, ml_dtypes=None)
import edgeattn
from edgeattn.program.fused import Fused
from edgeattn.decode.decoder import Decoder
decoder = Decoder(Fused.read(Path(sys.argv[1])), backend="cpu", threads=1, prefill_size=10**6)
cache = decoder.manager.new()
expected = decoder.forward([(cache.fork(), [1, 2])])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, -1))
try:
    decoder.forward([(cache, [1] * 400_000)])
except edgeattn.OutOfMemory as error:
    print(error)
assert (decoder.forward([(cache, [1, 2])]) == expected).all()
"""
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("the sanitizer needs its address space")
    fuse_decoder(exports.path(name), tmp_path)
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert f"{refused} more" in result.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=999), "version 999"),
        (lambda manifest: manifest.pop("attentions"), "damaged"),
        (lambda manifest: manifest["attentions"][0].update(heads="4"), "damaged"),
        (lambda manifest: manifest.update(generation=None), "not a decoder"),
        (lambda manifest: manifest["attentions"][0].update(heads=8), "heads that the manifest gives"),
        (lambda manifest: manifest["attentions"][0].update(packed=False), "heads that the manifest gives"),
        (lambda manifest: manifest["attentions"][0].update(rope_dim=8), "one row of angles"),
        (lambda manifest: manifest["attentions"][0].update(rope_dim=64), "RoPE turns 64"),
        (lambda manifest: manifest["attentions"][0].update(cache=3), "contradicts itself"),
        (lambda manifest: manifest["attentions"][1].update(layer=2), "out of order"),
        (lambda manifest: manifest["attentions"].pop(), "no such node"),
    ],
)
def test_a_manifest_that_is_damaged_or_belies_its_graph_is_refused(tmp_path, change, message):
    fuse_decoder(exports.path("genai-llama-fp32"), tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    change(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(edgeattn.Error, match=message):
        decoder = in_onnxruntime(tmp_path)
        decoder.forward([(decoder.manager.new(), IDS)])


@pytest.mark.parametrize(
    ("place", "array", "message"),
    [
        (0, np.array(12345), "only in the session that edgeattn made"),
        (1, np.zeros((1, 4, 128), np.float32), "one row of angles"),
        (1, np.zeros((5, 1, 128), np.float32), "not those of the step"),
        (1, np.zeros(640, np.float32), "heads that the manifest gives"),
        (4, np.ones((1, 1, 5, 4), bool), "mask does not broadcast"),
        (5, np.ones((5, 5), np.float32), "mask does not broadcast"),
        (6, np.ones((1, 1, 1, 5, 8), np.float32), "more than four axes"),
    ],
)
@pytest.mark.native
def test_a_forged_node_is_stopped_before_a_kernel_sees_it(tmp_path, place, array, message):
    fuse_decoder(exports.path("genai-llama-fp32"), tmp_path)
    graph = onnx.load(tmp_path / "fused.onnx", load_external_data=False)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(array, "forged"))
    next(node for node in graph.graph.node if node.op_type == "FusedAttention").input[place] = "forged"
    (tmp_path / "fused.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(BadInput, match=message):
        decoder = in_onnxruntime(tmp_path)
        decoder.forward([(decoder.manager.new(), IDS[:5])])


@pytest.mark.parametrize("name", ["genai011-mistral-fp32", "optimum-gemma2", "optimum-gpt2"])
def test_token_by_token_crosses_pages_and_windows_beside_a_fork(tmp_path, name):
    decoder = open_decoder(tmp_path, name)
    cache, whole = (
        decoder.manager.new(),
        decoder.forward([(decoder.manager.new(), IDS[:90])], all_logits=True),
    )
    decoder.forward([(cache, IDS[:50])])
    fork, expected = cache.fork(), decoder.forward([(decoder.manager.new(), [*IDS[:50], 7, 8])])
    singly = [decoder.forward([(cache, [token])])[0] for token in IDS[50:90].tolist()]
    assert_close(name, np.array(singly), whole[50:])
    decoder.forward([(fork, [7])])  # its page has been written beyond its end
    assert_close(name, decoder.forward([(fork, [8])]), expected)
    with pytest.raises(BadInput, match="256 is outside"):
        decoder.forward([(cache, [256])])
    assert (len(cache), len(fork)) == (90, 52)
