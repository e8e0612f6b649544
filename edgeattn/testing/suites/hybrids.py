"""Programs with recurrent state, shared keys and unequal heads.

An op that keeps something is held to float64 on its sequence's whole history, as the backend computed that.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from edgeattn.cache import KVCache
from edgeattn.op import Array
from edgeattn.plugin.states import NO_SLOT, KeepsStates, Recurring, Transition
from edgeattn.program.ops import Attend, Convolve, DeltaRule, Recurrent
from edgeattn.testing import compare, expected
from edgeattn.testing.case import case
from edgeattn.testing.rig import Rig
from edgeattn.testing.samples import RecurrentOps, Sample, SmallDecoder, SmallHybrid, SmallSharing
from edgeattn.testing.suites.programs import AXES, LIMIT, check_ops, compile_sample

History = dict[str, Array]
"""Each op's results for one sequence, from its start."""


def _extended(past: Sequence[History], counts: Sequence[int], results: Mapping[str, Array]) -> list[History]:
    histories = []
    for history, count, end in zip(past, counts, np.cumsum(counts), strict=True):
        new = {name: x[end - count : end] for name, x in results.items()}
        histories.append({name: np.concatenate([history.get(name, x[:0]), x]) for name, x in new.items()})
    return histories


def _check_recurrent(sample: Sample, history: History, count: int) -> None:
    """Its last `count` rows."""
    for name, op in sample.recurrent.items():
        right = expected.op_result(op, history, sample.files, {})
        compare.close(history[name][-count:], right[-count:], LIMIT, axes=AXES, what=f"op {name!r}")


def _check_state(name: str, op: Recurrent, history: History, state: Array) -> None:
    """It has the layout that files and other backends expect."""
    state, x, what = state.reshape(op.state_shape), history[op.x], f"the state of {name!r}"
    if isinstance(op, Convolve):
        compare.identical(state, np.concatenate([np.zeros_like(state), x])[len(x) :], what, axes=AXES)
    if isinstance(op, DeltaRule):
        q = x[-1, : op.key_heads * op.key_dim].reshape(op.key_heads, -1).astype(np.float64)
        q = op.scale * q / np.sqrt(np.sum(q * q, axis=1, keepdims=True) + op.epsilon)
        read = np.einsum("hk,hkv->hv", q.repeat(op.value_heads // op.key_heads, axis=0), state)
        compare.close(read.reshape(1, -1), history[name][-1:], LIMIT, axes=AXES, what=f"a query times {what}")


@case("programs", kv=["float32"])
def recurrent_ops(rig: Rig) -> None:
    """Slices shorter than a convolution, forks of one slot, slots that hold NaN, and a pool that grows."""
    sample = RecurrentOps(int(rig.rng.integers(2**32)))
    compiled, backend = compile_sample(rig, sample, sample.ops), rig.choice.backend
    assert isinstance(backend, KeepsStates)
    pool = backend.states(sample.state_sizes, rig.allocator, rig.choice.target)
    rig.closing.enter_context(closing(pool))
    histories: dict[int, History] = {NO_SLOT: {}}

    def held(slot: int) -> list[Array]:
        return [pool.read(state, slot) for state in range(len(sample.state_sizes))]

    def step(*parts: tuple[int, int, int]) -> None:
        transitions = tuple(Transition(*each) for each in parts)
        counts, sources, targets = zip(*transitions, strict=True)
        slots = 1 + max(*histories, *targets)
        rig.each_allocation_failing(lambda: pool.resize(slots), lambda: None)
        for state, size in enumerate(sample.state_sizes):
            pool.write(state, targets[0], np.full(size, np.nan, np.float32))
        before = {slot: np.concatenate(held(slot)) for slot in histories.keys() - {NO_SLOT, *targets}}
        host = {name: rig.guarded(x) for name, x in sample.host(sum(counts)).items()}
        results = rig.each_allocation_failing(
            lambda: compiled.run(host, Recurring(pool, transitions)), lambda: None
        )
        new = _extended([histories[slot] for slot in sources], counts, results)
        for slot, history, count in zip(targets, new, counts, strict=True):
            histories[slot] = history
            _check_recurrent(sample, history, count)
            for (name, op), values in zip(sample.recurrent.items(), held(slot), strict=True):
                _check_state(name, op, history, values)
        for slot, values in before.items():
            compare.identical(np.concatenate(held(slot)), values, f"slot {slot}", axes=["float"])

    step((1, NO_SLOT, 0))
    step((1, 0, 1))
    step((2, 1, 0), (35, NO_SLOT, 2), (1, 1, 3))
    pool.copy(2, 1)
    for state, values in enumerate(held(0)):
        pool.write(state, 3, values)
    histories |= {1: histories[2], 3: histories[0]}
    step((1, 3, 0), (1, 1, 2), (1, NO_SLOT, 4))
    step((17, 2, 1))


class _Followed(NamedTuple):
    """One sequence, in the cache of each of the two programs."""

    caches: tuple[KVCache, ...]
    history: History

    def fork(self) -> "_Followed":
        return _Followed(tuple(each.fork() for each in self.caches), dict(self.history))


def _check_attention(rig: Rig, sample: Sample, name: str, op: Attend, history: History, count: int) -> None:
    attends = [op for op in sample.ops.values() if isinstance(op, Attend)]
    spec, past = sample.specs[op.index], len(history[name]) - count
    *_, owner = (
        x for x in attends[: op.index + 1] if not x.shared and sample.windows[x.index] == spec.window
    )
    _, k, v = expected.split_heads(history[owner.x], sample.specs[owner.index])
    q = history[op.x][past:, : spec.heads * spec.head_dim].reshape(count, spec.heads, -1)
    turned = expected.rotated(q, sample.rope, past), expected.rotated(k, sample.rope, 0), v
    right = expected.ragged([turned], causal=True, window=spec.window, scale=spec.scale)
    result = compare.by_sequence(history[name][past:].reshape(count, spec.heads, -1), [count])
    rig.expect(result, right, f"op {name!r}")


def _follow(rig: Rig, sample: SmallDecoder) -> None:
    """A slice with no logits, the rest of a prompt, decodes, forks and batches, each out of memory at first.

    One program gives every op's result. The other gives only the head's, so it may reuse memory and skip ops.
    """
    programs = [compile_sample(rig, sample, outputs) for outputs in (sample.ops, ["head"])]
    managers = [rig.manager(**each.cache_options) for each in programs]

    def step(parts: Sequence[tuple[_Followed, int]], rows: Sequence[int]) -> None:
        counts = [count for _, count in parts]
        host = {
            "ids": rig.rng.integers(sample.vocab_size, size=sum(counts)),
            "rows": np.array(rows, np.int64),
        }

        def run(at: int) -> dict[str, Array]:
            caches = [(each.caches[at], count) for each, count in parts]
            return rig.each_allocation_failing(
                lambda: programs[at].step(managers[at], caches, host), lambda: None
            )

        results = run(0)
        check_ops(sample, host, results)
        compare.close(
            run(1)["head"], results["head"], rig.limit, axes=AXES, what="the head as the only output"
        )
        by_token = {name: x for name, x in results.items() if name not in ("last", "head")}
        histories = _extended([each.history for each, _ in parts], counts, by_token)
        for (each, count), history in zip(parts, histories, strict=True):
            each.history.update(history)
            _check_recurrent(sample, history, count)
            for name, op in sample.ops.items():
                if isinstance(op, Attend):
                    _check_attention(rig, sample, name, op, history, count)

    first, second = (_Followed(tuple(each.new() for each in managers), {}) for _ in range(2))
    step([(first, 58)], [])
    step([(first, 5)], [4])
    step([(first, 1)], [0])
    fork = first.fork()
    step([(first, 1), (second, 7), (fork, 2)], [0, 7, 9])
    step([(fork, 4), (second, 3)], [5, 1])
    step([(fork, 1), (first, 1), (second, 1)], [0, 1, 2])


@case("programs", kv=["int8"])
def hybrid_decoder(rig: Rig) -> None:
    _follow(rig, SmallHybrid(4, seed=int(rig.rng.integers(2**32))))


@case("programs", [(24, 40), (256, 512)])
def shared_keys(rig: Rig, local_dim: int, global_dim: int) -> None:
    _follow(rig, SmallSharing(local_dim, global_dim, int(rig.rng.integers(2**32))))
