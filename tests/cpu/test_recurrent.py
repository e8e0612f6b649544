"""Convolutions and delta rules on the CPU: the interpreter's numbers, and the same bits in any company."""

from contextlib import closing, contextmanager

import numpy as np
import pytest

from edgeattn import testing
from edgeattn.errors import BadInput
from edgeattn.plugin import Target
from edgeattn.plugin.states import NO_SLOT, Recurring, Transition
from edgeattn.program.interpreter import interpret
from edgeattn.testing.samples import RecurrentOps
from edgeattn_cpu import CpuBackend
from sample_program import compiled, error

pytestmark = pytest.mark.native


@contextmanager
def stepping(sample, threads=1, sizes=None):
    """A function that runs a step of (tokens, source, target), and its pool of six slots."""
    allocator = testing.GuardedAllocator()
    with (
        compiled(sample.program(sample.recurrent), sample.files, threads, (allocator, allocator)) as program,
        closing(CpuBackend().states(sizes or sample.state_sizes, allocator, Target(0, threads))) as pool,
    ):
        pool.resize(6)
        yield (
            lambda host, *parts: program.run(0, host, [], Recurring(pool, [Transition(*x) for x in parts])),
            pool,
        )
    allocator.verify()


def states(sample, pool, slot):
    return np.concatenate([pool.read(state, slot) for state in range(len(sample.state_sizes))])


def test_a_sequence_has_the_same_bits_in_any_slices_and_company_on_any_threads(isa):
    sample = RecurrentOps()
    host, stranger = sample.host(70), sample.host(3)
    with stepping(sample) as (step, pool):
        whole, state = step(host, (70, NO_SLOT, 0)), states(sample, pool, 0)
    for name, right in interpret(sample.ops, sample.files, host).items():
        assert name not in whole or error(whole[name], right) < 2e-6, name

    for threads, ends in [(3, [1, 2, 3, 40, 41, 70]), (2, [33, 69, 70]), (7, [5, 70])]:
        with stepping(sample, threads) as (step, pool):
            source = NO_SLOT
            for turn, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
                rows = {name: np.concatenate([stranger[name], x[first:end]]) for name, x in host.items()}
                results = step(rows, (1, source, 4), (2, NO_SLOT, 5), (end - first, source, turn % 2))
                source = turn % 2
                for name, result in results.items():
                    assert result[3:].tobytes() == whole[name][first:end].tobytes(), (name, threads, end)
            assert states(sample, pool, source).tobytes() == state.tobytes()


def test_a_state_fades_to_zero_without_denormals_and_the_thread_keeps_its_own(isa):
    sample = RecurrentOps()
    with stepping(sample) as (step, pool):
        step(sample.host(5), (5, NO_SLOT, 0))
        silence = {name: 0 * x for name, x in sample.host(4).items()}
        for turn in range(12):
            step(silence, (4, turn % 2, 1 - turn % 2))
            sizes = np.abs(pool.read(6, 1 - turn % 2))
            assert not np.any((sizes > 0) & (sizes < np.finfo(np.float32).tiny))
    slowest, _, fastest = sizes.reshape(3, -1)
    assert slowest.all() and not fastest.any()
    assert np.float32(2e-38) / np.float32(8) > 0


def test_gates_of_any_size_give_what_the_interpreter_does(isa):
    sample = RecurrentOps()
    host = {name: x * (300 if name.startswith("gates") else 1) for name, x in sample.host(20).items()}
    with stepping(sample) as (step, _):
        results, right = step(host, (20, NO_SLOT, 0)), interpret(sample.ops, sample.files, host)
    assert max(error(result, right[name]) for name, result in results.items()) < 1e-5


@pytest.mark.parametrize(
    "parts",
    [
        *([(3, 0, target)] for target in (0, -1, 6)),
        *([(3, source, 0)] for source in (-2, 6)),
        *([(tokens, 0, 1)] for tokens in (2, 4)),
        [(2, 0, 1), (1, 2, 1)],
        [(2, 0, 1), (1, 1, 2)],
        [(3, 0, 1), (0, 2, 3)],
        [(4, 0, 1), (-1, 2, 3)],
        [],
    ],
)
def test_transitions_that_do_not_fit_are_refused(parts):
    sample = RecurrentOps()
    with stepping(sample) as (step, _), pytest.raises(BadInput, match="tokens"):
        step(sample.host(3), *parts)


def test_a_pool_that_does_not_hold_the_states_is_refused():
    sample = RecurrentOps()
    *others, last = sample.state_sizes
    for sizes in (others, [*others, last - 16]):
        with stepping(sample, sizes=sizes) as (step, _), pytest.raises(BadInput, match="'delta8'"):
            step(sample.host(3), (3, NO_SLOT, 0))
    with (
        compiled(sample.program(sample.recurrent), sample.files) as program,
        pytest.raises(BadInput, match="recurrent state"),
    ):
        program.run(0, sample.host(3), [])
