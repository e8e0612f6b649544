"""Each planted fault fails the quick sample, in the feature that it breaks."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest

from edgeattn import testing
from edgeattn.op.reference import LIMITS
from edgeattn.plugin.simple import HostPool
from edgeattn.plugin.states import NO_SLOT
from edgeattn.program.ops import DeltaRule, MatMul, Norm
from edgeattn.testing import compare
from planted import miscompiling, planted


def changing_the_spec(change):
    class FaultyPool(HostPool):
        def attend(self, plan, layer, spec, q, k, v):
            return super().attend(plan, layer, replace(spec, **change(spec)), q, k, v)

    return FaultyPool


def ignoring(**defaults):
    return changing_the_spec(lambda spec: defaults)


class WrongHeads(HostPool):
    """Head h reads kv head h % kv_heads."""

    def attend(self, plan, layer, spec, q, k, v):
        order = np.argsort(np.arange(spec.heads) % spec.kv_heads, kind="stable")
        return super().attend(plan, layer, spec, q[:, order], k, v)[:, np.argsort(order)]


class CausalOffByOne(HostPool):
    def _attend(self, sequence, layer, spec, mask, q, out):
        if spec.causal and mask is None and spec.window is None:
            mask = np.tri(sequence.queries, sequence.length, sequence.length - sequence.queries + 1, bool)[
                None
            ]
            spec = replace(spec, causal=False)
        super()._attend(sequence, layer, spec, mask, q, out)


def poke(x, offset):
    """Write one byte as C would, whatever the array's bounds and flags."""
    ctypes.memset(x.ctypes.data + offset, 0x55, 1)


class WritesPastItsPages(HostPool):
    def attend(self, *arguments):
        poke(self._chunks[0].data, self._chunks[0].nbytes)
        return super().attend(*arguments)


class WritesBeforeItsPages(HostPool):
    def attend(self, *arguments):
        poke(self._chunks[0].data, -1)
        return super().attend(*arguments)


class WritesToItsInput(HostPool):
    def attend(self, plan, layer, spec, q, k, v):
        out = super().attend(plan, layer, spec, q, k, v)
        if len(q) and q.flags.c_contiguous:
            poke(q, 3)
        return out


class WritesPastItsInput(HostPool):
    def attend(self, plan, layer, spec, q, k, v):
        if len(q) and q.flags.c_contiguous and not q.flags.writeable:
            poke(q, q.nbytes)
        return super().attend(plan, layer, spec, q, k, v)


class WeighsUnusedSlotsByZero(HostPool):
    def _attend(self, sequence, layer, spec, mask, q, out):
        super()._attend(sequence, layer, spec, mask, q, out)
        out += 0 * self.read(layer, sequence.pages)["values"].sum()


class TakesPaddingAsItsOffset(HostPool):
    def _append(self, sequence, layer, k, v, mask):
        super()._append(sequence, layer, k, v, None)


class CopiesOneLayer(HostPool):
    def copy(self, source, target):
        self._page(target)[0] = self._page(source)[0]


class Leaks(HostPool):
    def close(self):
        pass


class RoundsToHalves(HostPool):
    def attend(self, *arguments):
        return super().attend(*arguments).astype(np.float16).astype(np.float32)


FAULTS = {
    "wrong head mapping": (WrongHeads, "grouped-6-2/int8", "has error"),
    "causal off by one": (CausalOffByOne, "sees_last_key-70-70/int8", "has error"),
    "ignored mask": (ignoring(mask=None), "masks/broadcast*int8", "has error"),
    "write past the end": (WritesPastItsPages, "cache/across", "past the end"),
    "write before the start": (WritesBeforeItsPages, "dense/", "before the start"),
    "write to an input": (WritesToItsInput, "cache/across", "read-only input"),
    "write past an input": (WritesPastItsInput, "cache/across", "guard of an input"),
    "window off by one": (
        changing_the_spec(lambda spec: {"window": spec.window and spec.window + 1}),
        "window/*int8",
        "has error",
    ),
    "ignored softcap": (ignoring(softcap=None), "softcap/*int8", "has error"),
    "ignored alibi": (ignoring(alibi=None), "alibi/*int8", "has error"),
    "ignored sinks": (ignoring(sinks=None), "sinks/*int8", "has error"),
    "ignored output scale": (ignoring(output_scale=1.0), "output_scale/*int8", "has error"),
    "ignored rope": (ignoring(rotation=None), "rope/*int8", "has error"),
    "reads unused slots": (WeighsUnusedSlotsByZero, "cache/across*float32", "not finite"),
    "padding as the offset": (TakesPaddingAsItsOffset, "first_key_is_padding-other", "has error"),
    "copies one layer": (CopiesOneLayer, "pool/copy", "not bit for bit"),
    "leaks": (Leaks, "dense/", "leaked"),
    "half precision": (RoundsToHalves, "dense/*float32", "has error"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_every_case_aimed_at_it(fault):
    pool, pattern, words = FAULTS[fault]
    with planted(pool):
        results = list(testing.check("planted", testing.cases(pattern, quick=True)))
    assert [(str(each.case), each.reason) for each in results if words not in (each.reason or "")] == []
    assert {each.outcome for each in results} == {"failed"}


def changing_ops(kind, change):
    return lambda ops, outputs: {
        name: replace(op, **change(op)) if isinstance(op, kind) else op for name, op in ops.items()
    }


def without_zero_points(op):
    middle = [x.blocks and replace(x.blocks, zeros=1 << x.blocks.bits - 1) for x in op.matrices]
    return {"matrices": tuple(replace(x, blocks=each) for x, each in zip(op.matrices, middle, strict=True))}


def loses_residuals_that_are_no_outputs(ops, outputs):
    forgetting = changing_ops(MatMul, lambda op: {} if op.residual in outputs else {"residual": None})
    return forgetting(ops, outputs)


class Wrapped:
    def __init__(self, executable):
        self.executable, self.close = executable, executable.close


class IgnoresRope(Wrapped):
    def run(self, routine, host, attendings, *recurring):
        unturned = [replace(each, spec=each.spec.with_rotation(None)) for each in attendings]
        return self.executable.run(routine, host, unturned, *recurring)


class HasOneLayer(Wrapped):
    def run(self, routine, host, attendings):
        first = [replace(each, layers=dict.fromkeys(each.layers, 0)) for each in attendings]
        return self.executable.run(routine, host, first)


class ForgetsStates(Wrapped):
    def run(self, routine, host, attendings, recurring):
        anew = tuple(each._replace(source=NO_SLOT) for each in recurring.transitions)
        return self.executable.run(routine, host, attendings, replace(recurring, transitions=anew))


class KeepsItsWeights:
    def __init__(self, executable):
        self.run, self.close = executable.run, lambda: None


MISCOMPILED = {
    "no bias": ({"rewrite": changing_ops(MatMul, lambda op: {"bias": None})}, "every_op", "op 'gate'"),
    "no mean": ({"rewrite": changing_ops(Norm, lambda op: {"centered": False})}, "every_op", "op 'norm'"),
    "no zero points": ({"rewrite": changing_ops(MatMul, without_zero_points)}, "op-*zeros", "op 'gate'"),
    "quantizes unasked": (
        {"rewrite": changing_ops(MatMul, lambda op: {"quantizes_activations": True})},
        "every_op-int8+zeros/",
        "op 'gate'",
    ),
    "memory reused too soon": (
        {"rewrite": loses_residuals_that_are_no_outputs},
        "decoder",
        "the only output",
    ),
    "memory reused too soon, in any op": (
        {"rewrite": loses_residuals_that_are_no_outputs},
        "every_op",
        "the only output",
    ),
    "no rope": ({"wrap": IgnoresRope}, "decoder", "op 'attend"),
    "no rope beside shared keys": ({"wrap": IgnoresRope}, "shared_keys", "op 'attend"),
    "no state": ({"wrap": ForgetsStates}, "hybrid", "op 'convolved'"),
    "wrong decay": (
        {"rewrite": changing_ops(DeltaRule, lambda op: {"decay_bias": op.decay_scale})},
        "recurrent",
        "op 'delta",
    ),
    "one layer": ({"wrap": HasOneLayer}, "decoder-", "layer 0"),
    "leaks": ({"wrap": KeepsItsWeights}, "every_op", "leaked"),
}


@pytest.mark.parametrize("fault", MISCOMPILED)
def test_a_miscompiled_program_fails_every_case_aimed_at_it(fault):
    changes, pattern, words = MISCOMPILED[fault]
    with miscompiling(**changes):
        results = list(testing.check("cpu", testing.cases(f"programs/*{pattern}", quick=True)))
    assert [(str(each.case), each.reason) for each in results if words not in (each.reason or "")] == []
    assert {each.outcome for each in results} == {"failed"}


def test_a_mismatch_names_its_place_both_values_and_the_seed():
    class OneWrongValue(HostPool):
        def attend(self, *arguments):
            out = super().attend(*arguments)
            self.calls = getattr(self, "calls", 0) + 1
            if self.calls == 3:
                right.append(float(out[11, 2, 5]))
                out[11, 2, 5] = 7
            return out

    right = []
    (case,) = testing.cases("iree_batches/float32")
    with planted(OneWrongValue), pytest.raises(testing.Failure) as failure:
        case.run("planted", seed=42)
    found = re.search(
        r"batch 2, head 2, query 11, channel 5, got 7 and expected (\S+) \(seed 42\)", str(failure.value)
    )
    assert float(found[1]) == pytest.approx(right[0], abs=1e-6)


def test_one_wrong_row_does_not_drown_among_right_ones():
    right = np.random.default_rng(0).standard_normal((1, 8, 1000, 16))
    result = right.copy()
    result[0, 3, 500] = 0
    assert np.linalg.norm(result - right) / np.linalg.norm(right) < LIMITS["int8"]
    with pytest.raises(testing.Failure, match="head 3, query 500"):
        compare.close(result, right, LIMITS["int8"])


def test_a_case_fails_unless_it_raised_the_count_of_dispatches():
    class Counting(HostPool):
        def attend(self, *arguments):
            self._backend.dispatches += 1
            return super().attend(*arguments)

    chosen = testing.cases("bad-input", "pool/", "nothing_to_attend", "ncnn", kv="int8")
    with planted(Counting, dispatches=0):
        assert {each.outcome for each in testing.check("planted", chosen)} == {"passed"}
    with planted(dispatches=0):
        assert all("dispatches" in each.reason for each in testing.check("planted", chosen))


def test_an_exception_fails_its_case_and_the_rest_still_run():
    with planted(lambda *arguments: 1 / 0):
        results = list(testing.check("planted", testing.cases("iree_batches", kv="int8")))
    assert [(each.outcome, each.reason[:17]) for each in results] == [("failed", "ZeroDivisionError")] * 2
