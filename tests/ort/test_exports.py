"""The stand-in session against onnxruntime, on every sample export."""

import numpy as np
import pytest

import edgeattn
import exports
from exports import Loop, assert_close
from support import export, need_backend

# Each new shape of head compiles its kernels, which PoCL is slow at.
GPU_SAMPLE = {
    "opencl": {"optimum-t5-merged"},
    "vulkan": {
        "optimum-t5-merged",
        "optimum-gemma2-eager",
        "genai-llama-tied-int4",
        "optimum1-gpt2-merged",
        "optimum-vit",
    },
}
STEPS = (19, 1, 1, 5, 1)  # past the windows of 16


def on_backends(names):
    def marks(name, backend):
        return () if backend == "cpu" or name in GPU_SAMPLE[backend] else pytest.mark.slow

    backends = ("cpu", "opencl", "vulkan")
    cases = [pytest.param(name, each, marks=marks(name, each)) for name in names for each in backends]
    return pytest.mark.parametrize(("name", "backend"), cases)


def fused(name, backend="cpu", **options):
    strict = name != exports.UNFUSED
    return edgeattn.InferenceSession(
        exports.path(name), backend=need_backend(backend), threads=1, strict=strict, **options
    )


def steps(batch, padding=None):
    rng = np.random.default_rng(batch)
    for index, count in enumerate(STEPS):
        real = np.ones((batch, count), np.int64)
        if padding and not index:
            real[0, slice(0, 7) if padding == "left" else slice(-7, None)] = 0
        yield rng.integers(3, 250, (batch, count)), real


@on_backends(exports.DECODERS)
def test_a_decoder_gives_onnxruntimes_logits_over_prefill_decode_and_padding(name, backend):
    session = fused(name, backend)
    plain = exports.plain(name)
    assert session.report.on_device == (backend != "cpu" and name in exports.LOWERED)
    assert session.report.fused == (0 if name == exports.UNFUSED else 4 if "merged" in name else 2)
    for batch, padding in ((1, None), (2, "left"), (3, "right")):
        ours, together = Loop(session, name), Loop(plain, name)
        alone = [Loop(plain, name) for _ in range(batch)]
        for ids, real in steps(batch, padding):
            logits, seen = ours.step(ids, real), real.astype(bool)
            if name in exports.GROUPED_DECODERS:  # onnxruntime's op mistakes padding on the left
                expected = np.concatenate([alone[n].step(ids[n, seen[n]][None])[0] for n in range(batch)])
            elif name == "genai011-llama-fp32-cuda" and together.past:  # it takes one token at a time
                expected = np.concatenate([together.step(each[:, None]) for each in ids.T], axis=1)[seen]
            else:
                expected = together.step(ids, real)[seen]
            assert_close(name, logits[seen], expected)


@on_backends(exports.CROSS_DECODERS)
def test_cross_attention_gives_onnxruntimes_logits(name, backend):
    rng = np.random.default_rng(0)
    first = name.replace("-past", "")
    source = {"encoder_hidden_states": rng.standard_normal((2, 30, 64), np.float32)}
    source["encoder_attention_mask"] = (np.arange(30) < np.array([[30], [21]])).astype(np.int64)
    ours, theirs = Loop(fused(first, backend), first, **source), Loop(exports.plain(first), first, **source)
    for index, (ids, _) in enumerate(steps(2)):
        if index == 1 and name != first:  # another session takes over the presents
            pasts = ours.past, theirs.past
            ours, theirs = (
                Loop(fused(name, backend), name, **source),
                Loop(exports.plain(name), name, **source),
            )
            ours.past, theirs.past = pasts
        assert_close(name, ours.step(ids), theirs.step(ids))
    for past, expected in theirs.past.items():
        assert not isinstance(ours.past[past], np.ndarray)
        assert_close(name, ours.past[past], expected)


@on_backends(exports.ENCODERS)
def test_an_encoder_gives_onnxruntimes_output(name, backend):
    session, rng = fused(name, backend), np.random.default_rng(0)
    plain = exports.plain(name.replace("mha-opset23", "mha-opset18"))  # it refuses the later one
    assert session.report.fused == 2
    assert session.report.on_device == (backend != "cpu" and name in exports.LOWERED)
    for tokens, real in ((9, [[0, 9]]), (70, [[0, 70], [0, 41]]), (12, [[5, 12], [0, 12]])):
        seen = np.array([(start <= np.arange(tokens)) & (np.arange(tokens) < end) for start, end in real])
        known = {
            "input_ids": rng.integers(0, 250, seen.shape),
            "token_type_ids": rng.integers(0, 2, seen.shape),
            "attention_mask": seen.astype(np.int64),
            "key_padding_mask": ~seen,
            "x": rng.standard_normal((*seen.shape, 64), np.float32),
        }
        feeds = {each.name: known.get(each.name) for each in session.get_inputs()}
        if picture := {"pixel_values", "input_features"} & feeds.keys():
            with np.load(export(name) / "reference.npz") as sample:
                shape = next(each.shape for key, each in sample.items() if min(picture) in key)
            feeds, seen = {min(picture): rng.standard_normal((len(seen), *shape[1:]), np.float32)}, ...
        assert_close(name, session.run(None, feeds)[0][seen], plain.run(None, feeds)[0][seen])


@pytest.mark.parametrize("name", exports.ALL)
def test_inputs_and_outputs_are_described_as_onnxruntime_does(name):
    session, plain = fused(name), exports.plain(name)

    def described(ports):
        return [(each.name, each.type, len(each.shape)) for each in ports]

    assert described(session.get_outputs()) == described(plain.get_outputs())
    assert described(session.get_inputs()) == described(plain.get_inputs())
    assert [each.shape for each in session.get_inputs()] == [each.shape for each in plain.get_inputs()]


@pytest.mark.parametrize("name", ["optimum-qwen2", "genai-qwen3-fp32"])
def test_an_int8_cache_quantizes_keys_a_little(name):
    ours, theirs = Loop(fused(name, kv="int8"), name), Loop(exports.plain(name), name)
    for ids, _ in steps(1):
        assert_close(name, ours.step(ids), theirs.step(ids), kv="int8")
    key = "past_key_values.0.key"
    assert 1e-4 < np.abs(ours.past[key] - theirs.past[key]).max() < 0.02 * np.abs(theirs.past[key]).max()


def test_quantized_attention_is_left_with_its_reason():
    left = fused(exports.UNFUSED).report.left
    assert len(left) == 2
    assert all("Softmax" in each.node and "quantized" in each.reason for each in left)
    with pytest.raises(edgeattn.Unsupported, match="quantized"):
        edgeattn.InferenceSession(exports.path(exports.UNFUSED), strict=True)
