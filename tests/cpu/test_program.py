"""Programs on the CPU: each op against the interpreter, the same bits in any company, and their memory."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest

import edgeattn
from edgeattn import testing
from edgeattn.plugin import HostAllocator, Target
from edgeattn.program.ops import FUNCTIONS, Activation, Elementwise, Gather, Input, MatMul, Norm
from edgeattn.program.weights import Files, Matrix, TensorRef
from edgeattn.testing.samples import EveryOp
from edgeattn_cpu import CpuBackend, library
from sample_program import SPEC, Interpreted, attending, compiled, error, new_pool

pytestmark = pytest.mark.native


@pytest.fixture(params=library.instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CPU_ISA", request.param)


def run(sample, host, outputs=("head",), threads=1):
    with compiled(sample.program(outputs), sample.files, threads) as executable:
        return executable.run(0, host, [attending(new_pool(threads), len(host["indices"]))])


def run_alone(sample, ops, x):
    """The last of these ops, which read x."""
    sample.ops = {"x": Input("x", x.shape[1]), **ops}
    program = sample.program(list(ops)[-1:])
    with compiled(program, sample.files) as executable:
        results = [each.run(0, {"x": x}, []) for each in (executable, Interpreted(program, sample.files))]
    return [each.popitem()[1] for each in results]


@pytest.mark.parametrize(
    ("bits", "quantizes"), [(4, False), (4, True), (8, False), (8, True), (16, True), (32, False)]
)
def test_every_op_gives_what_the_interpreter_does(isa, bits, quantizes):
    sample, allocator = EveryOp(bits, quantizes=quantizes), testing.GuardedAllocator()
    limit = 0.1 if quantizes and bits <= 8 else 2e-5
    for outputs in (list(sample.ops), ["head"]):  # only what is no output lies in the arena
        program, pool = sample.program(outputs), new_pool(3)
        with compiled(program, sample.files, 3, (allocator, allocator)) as executable:
            for rows in (1, 140, 5):
                host, step = sample.host(rows), [attending(pool, rows)]
                results = executable.run(0, host, step)
                for name, right in Interpreted(program, sample.files).run(0, host, step).items():
                    assert error(results[name], right) < limit, (name, rows)
    allocator.verify()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_are_right_over_all_floats(isa, function):
    sizes = np.concatenate([np.linspace(0, 12, 500), np.logspace(-30, 30, 100)])
    x = np.array([[*sizes, *-sizes, np.nan]], np.float32)
    result, right = run_alone(EveryOp(32), {"y": Elementwise("x", Activation(function))}, x)
    np.testing.assert_allclose(result, right, rtol=1e-6, atol=5e-7)


def test_a_layer_norm_keeps_its_precision_far_from_zero(isa):
    sample = EveryOp(32)
    x = 1000 + sample.normal(2, 777)
    assert error(*run_alone(sample, {"y": Norm("x", 777, 777, 1e-12, True)}, x)) < 3e-4


@pytest.mark.parametrize(("bits", "quantizes"), [(4, True), (8, False), (16, False)])
def test_a_row_has_the_same_bits_in_any_company_on_any_threads(isa, bits, quantizes):
    sample = EveryOp(bits, wide=1100, quantizes=quantizes)
    sample.ops["out"] = replace(sample.ops["out"], x="qkv", matrices=(sample.matrix(70, 70),))
    host, outputs = sample.host(150), ["head", *FUNCTIONS]
    whole = run(sample, host, outputs)
    for threads, first, end in [(1, 7, 8), (3, 149, 150), (2, 3, 11), (7, 1, 138), (4, 20, 23)]:
        some = host | {"indices": host["indices"][first:end], "rows": np.arange(end - first)}
        for name, result in run(sample, some, outputs, threads).items():
            np.testing.assert_array_equal(result, whole[name][first:end], name)


def test_a_step_without_logits_runs_no_head():
    sample, backend, allocator = EveryOp(4), CpuBackend(), HostAllocator()
    sample.ops = {"x": Input("x", 70), "last": Gather(("x",), "rows"), "head": sample.ops["head"]}
    executable = backend.compile(sample.program(), sample.files, [SPEC], (allocator,) * 2, Target(0, 1))
    for rows in (0, 2):
        with backend.profile(Target(0, 1)) as seconds:
            logits = executable.run(0, sample.host(rows), [])["head"]
        assert logits.shape == (rows, 45)
        assert {kind for kind, each in seconds.items() if each} == ({"gather", "matmul"} if rows else set())


def test_a_step_without_logits_ends_at_the_last_op_that_keeps_something():
    sample, backend, allocator = EveryOp(4), CpuBackend(), HostAllocator()
    executable = backend.compile(sample.program(), sample.files, [SPEC], (allocator,) * 2, Target(0, 1))
    for rows in (0, 2):
        with backend.profile(Target(0, 1)) as seconds:
            executable.run(0, sample.host(9) | {"rows": np.arange(rows)}, [attending(new_pool(), 9)])
        assert seconds["attend"] and bool(seconds["elementwise"]) == bool(rows)


def test_a_long_step_returns_to_python_between_ops(monkeypatch):
    sample, calls, cpu_run = EveryOp(4), [], library.load().cpu_run
    host = sample.host(9)
    right = run(sample, host)["head"]
    monkeypatch.setattr("edgeattn_cpu.executable.CALL_SECONDS", 0)
    monkeypatch.setattr(library.load(), "cpu_run", lambda *step: calls.append(step) or cpu_run(*step))
    np.testing.assert_array_equal(run(sample, host)["head"], right)
    assert 1 < len(calls) < len(sample.ops)


def test_a_tied_table_is_held_once_and_halves_stay_halves():
    sample, allocator = EveryOp(16), testing.GuardedAllocator()
    table = sample.matrix(1024, 64)
    sample.ops = {"x": Gather((table,), "indices"), "head": MatMul("x", (table,), quantizes_activations=True)}
    with compiled(sample.program(), sample.files, allocators=(allocator, HostAllocator())):
        assert allocator.peak == 2 * 1024 * 64
    allocator.verify()


def test_the_arena_follows_the_step_and_not_the_depth():
    held = []
    for depth in (3, 30):
        sample, allocator = EveryOp(32), testing.GuardedAllocator()
        sample.ops = {"0": Input("x", 256)}
        sample.ops |= {str(at + 1): Elementwise(str(at), times=str(at)) for at in range(depth)}
        program = sample.program([str(depth)])
        with compiled(program, sample.files, allocators=(HostAllocator(), allocator)) as executable:
            for rows in (1000, 1):
                executable.run(0, {"x": np.ones((rows, 256))}, [])
                held.append(allocator.held)
    assert held == [2 * 1000 * 1024, 2 * 1024] * 2


def test_the_arena_gives_way_when_its_pool_grows_or_shrinks():
    sample, arena = EveryOp(4), testing.GuardedAllocator()
    host, pool = sample.host(9), new_pool()
    with compiled(sample.program(), sample.files, allocators=(HostAllocator(), arena)) as executable:
        before = executable.run(0, host, [attending(pool, 9)])["head"]
        for pages in (6, 1):
            assert arena.held
            pool.resize(pages)
            arena.verify()
            np.testing.assert_array_equal(executable.run(0, host, [attending(pool, 9)])["head"], before)


def test_every_failed_allocation_leaves_nothing_behind_and_a_retry_works():
    class Failing(testing.GuardedAllocator):
        def allocate(self, nbytes, place):
            self.left -= 1
            if self.left == -1:
                raise edgeattn.OutOfMemory("refused")
            return super().allocate(nbytes, place)

    sample = EveryOp(4)
    host = sample.host(9)
    right, failures = run(sample, host)["head"], 0
    for left in range(1, 6):
        allocator = Failing()
        allocator.left = left
        with (
            closing(new_pool(allocator=allocator, pages=1)) as pool,
            suppress(edgeattn.OutOfMemory),
            compiled(sample.program(), sample.files, allocators=(allocator, allocator)) as executable,
        ):
            with suppress(edgeattn.OutOfMemory):
                executable.run(0, host, [attending(pool, 9)])
            np.testing.assert_array_equal(executable.run(0, host, [attending(pool, 9)])["head"], right)
        allocator.verify()
        failures += allocator.left < 0
    assert failures == 3  # the weights, attention's scratch and the arena


@pytest.mark.parametrize("turned", [False, True])
def test_a_loaded_model_no_longer_needs_its_file(tmp_path, turned):
    sample, path = EveryOp(32), tmp_path / "weights"
    weights, x = sample.normal(700, 700), sample.normal(2, 700)
    path.write_bytes(b"odd" + weights.tobytes())
    matrix = Matrix(TensorRef("weights", 3, "float32", (700, 700)), 700, 0, 700, turned)
    sample.ops = {"x": Input("x", 700), "head": MatMul("x", (matrix,))}
    with compiled(sample.program(), Files(tmp_path, b"", ["weights"])) as executable:
        for content in (bytes(weights.nbytes + 3), b""):
            path.write_bytes(content)
            assert (
                error(executable.run(0, {"x": x}, [])["head"], x @ (weights if turned else weights.T)) < 1e-5
            )


def test_a_closed_executable_refuses_to_run():
    sample = EveryOp(4)
    with compiled(sample.program(), sample.files) as executable:
        pass
    with pytest.raises(edgeattn.Error, match="closed"):
        executable.run(0, sample.host(1), [attending(new_pool(), 1)])


def on_threads(threads):
    sample = EveryOp(4, wide=1100, quantizes=True)
    return run(sample, sample.host(30), threads=threads)["head"]


def test_programs_share_the_threads_and_may_want_more_than_there_are_cores():
    with ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(on_threads, [1, 2, 40, 3, 300, 5])
    np.testing.assert_array_equal(others, [first] * 5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="its allocator's locks do not survive a fork"
)
def test_a_forked_child_runs_programs_on_threads_of_its_own():
    right = on_threads(3)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(on_threads, [3]).get(60), right)
