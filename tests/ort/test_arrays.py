"""Presents as real arrays, and I/O binding."""

import gc

import numpy as np
import onnxruntime
import pytest

import edgeattn
import exports
from edgeattn.errors import BadInput, Unsupported
from exports import Loop, assert_close
from opcases import GENERATORS, compare
from replaced import copied_rows
from support import need_backend

IDS = np.random.default_rng(0).integers(3, 250, (3, 90))
KEY = "past_key_values.0.key"


def with_arrays(name, backend="cpu", **options):
    return edgeattn.InferenceSession(
        exports.path(name), backend=backend, threads=1, presents="arrays", **options
    )


@pytest.fixture(scope="module", params=["optimum-gpt2", "genai-llama-fp32"])
def name(request):
    return request.param


@pytest.fixture
def loops(name):
    """Ours and onnxruntime's, 62 tokens in."""
    both = [Loop(each, name) for each in (with_arrays(name), exports.plain(name))]
    for loop in both:
        loop.step(IDS[:, :62])
    return both


def assert_go_on_alike(name, loops, rows=3):
    for at in range(62, 66):
        assert_close(name, *(loop.step(IDS[:rows, at : at + 1]) for loop in loops))
    for past, expected in loops[1].past.items():
        assert type(loops[0].past[past]) is np.ndarray and loops[0].past[past].flags.writeable
        assert_close(name, loops[0].past[past], expected)


def test_rows_that_come_back_as_copies_in_any_order_are_not_copied_in(name, loops):
    for loop in loops:
        loop.past = {past: array[[2, 0, 2]] for past, array in loop.past.items()}
    with copied_rows() as copies:
        assert_go_on_alike(name, loops)
    assert not copies


def test_only_a_row_that_was_changed_is_copied_in(name, loops):
    for loop in loops:
        loop.past[KEY][1, :, 30] += 5
    with copied_rows() as copies:
        assert_go_on_alike(name, loops)
    assert copies == [62]


def test_a_cache_lasts_as_long_as_its_arrays(name, loops):
    other = Loop(session := loops[0].session, name)
    other.step(IDS[:1, 5:20])
    with copied_rows() as copies:
        assert_go_on_alike(name, loops)
    assert not copies
    loops[0].past.clear()
    other.step(IDS[:1, :1])
    gc.collect()
    manager = session._kept[0].manager
    manager.trim()
    assert manager.capacity == 64


@pytest.mark.parametrize("backend", ["cpu", "vulkan"])
def test_int8_gives_the_logits_that_it_gives_with_handles(name, backend):
    handles = edgeattn.InferenceSession(
        exports.path(name), backend=need_backend(backend), threads=1, kv="int8"
    )
    loops = [Loop(each, name) for each in (with_arrays(name, backend, kv="int8"), handles)]
    for ids in np.split(IDS[:, :66], [62, 63, 64, 65], axis=1):
        np.testing.assert_array_equal(*(loop.step(ids) for loop in loops))


@pytest.mark.parametrize("count", [15, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("generator", GENERATORS[:4], ids=lambda each: each.__name__)
def test_drawn_cases_give_onnxruntimes_outputs(generator, count):
    assert "fused" in [compare(generator, seed, presents="arrays") for seed in range(count)]


def test_a_buffer_that_is_bound_as_past_and_present_is_written_in_place():
    name, results = "genai-llama-fp32", []
    for session in (edgeattn.InferenceSession(exports.path(name), threads=1), exports.plain(name)):
        binding, buffers = session.io_binding(), []
        for port in (each for each in session.get_inputs() if each.name.startswith("past")):
            buffers.append(onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((1, 2, 80, 16), np.float32)))
            binding.bind_ortvalue_input(port.name, buffers[-1])
            binding.bind_ortvalue_output(port.name.replace("past_key_values", "present"), buffers[-1])
        with copied_rows() as copies:
            for start, end in ((0, 63), (63, 64), (64, 65)):
                binding.bind_cpu_input("input_ids", IDS[:1, start:end])
                binding.bind_cpu_input("attention_mask", np.ones((1, end), np.int64))
                binding.bind_output("logits")  # onnxruntime would use the last one's memory again
                session.run_with_iobinding(binding)
        assert not copies
        results.append([binding.get_outputs()[-1].numpy().copy(), *(each.numpy().copy() for each in buffers)])
    for result, expected in zip(*results, strict=True):
        assert_close(name, result, expected)


def test_a_wrong_binding_is_named():
    session, logits = with_arrays("optimum-gpt2"), np.zeros((1, 4, 256), np.float32)
    binding = session.io_binding()
    with pytest.raises(BadInput, match="have an output bound"):
        session.run_with_iobinding(binding)
    with pytest.raises(Unsupported, match="'cuda'"):
        binding.bind_output("logits", "cuda")
    binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
    with pytest.raises(BadInput, match="needs input_ids"):
        session.run_with_iobinding(binding)
    for port, array in Loop(session, "optimum-gpt2").feeds(IDS[:1, :5]).items():
        binding.bind_cpu_input(port, array)
    with pytest.raises(BadInput, match=r"logits is bound to float32 \(1, 4, 256\).*\(1, 5, 256\)"):
        session.run_with_iobinding(binding)
    assert not logits.any()
