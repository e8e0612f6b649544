"""Prove that a mask is causal, a window, padding, or all three. Any other stays a tensor.

Trying a mask on sample inputs proves nothing: a window of 4,096 looks causal on every short one. So its
elements are worked out for every case that its own comparisons tell apart, whatever the sizes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.elements import Elements, KeyFlag, PairSet, Undecided
from edgeattn.graph.facts import Shape
from edgeattn.graph.nodes import WRONG_GRAPH
from edgeattn.graph.site import Scope
from edgeattn.graph.sizes import at_least

HIDES = -6e4  # exporters hide a key with -inf, -1e9 or the lowest float, which in float16 is -65504
_MAX_CASES = 64


@dataclass(frozen=True)
class Masking:
    causal: bool
    window: int | None
    kind: Literal["none", "padding", "tensor"]
    tensor: ir.Value | None


@dataclass(frozen=True)
class Proof:
    causal: bool
    window: int | None
    flags: dict[KeyFlag, bool]
    """What these must say of a key for it to be seen."""


def combine(scope: Scope, masks: Sequence[ir.Value], biases: Sequence[ir.Value], sizes: Shape) -> Masking:
    """Each is bool or additive, with four axes that broadcast to `sizes`. `biases` stay as they are."""
    builder, facts = scope.builder, scope.builder.facts
    proofs, unproved = [], list(biases)
    for mask in masks:
        if (mask, sizes) not in scope.proofs:
            scope.proofs[mask, sizes] = _prove(scope, mask, sizes)
        if proof := scope.proofs[mask, sizes]:
            proofs.append(proof)
        else:
            unproved.append(mask)

    flags = dict.fromkeys(pair for proof in proofs for pair in proof.flags.items())
    seen = [_as_mask(builder, *pair) for pair in flags]
    seen += [each for each in unproved if facts[each].dtype == ir.DataType.BOOL]
    added = [builder.cast(each, ir.DataType.FLOAT) for each in unproved if each not in seen]
    tensor = builder.chain("And", seen) if seen else None
    if added:
        bias = builder.chain("Add", added)
        tensor = builder.op("Where", tensor, bias, builder.constant(-np.inf, np.float32)) if seen else bias
    window = min((proof.window for proof in proofs if proof.window), default=None)
    kind: Literal["none", "padding", "tensor"] = "tensor" if unproved else "padding" if flags else "none"
    return Masking(any(proof.causal for proof in proofs), window, kind, tensor)


def _as_mask(builder: Builder, flag: KeyFlag, wanted: bool) -> ir.Value:
    sizes = [size for size in builder.facts.shape(flag.value) if size != 1]
    mask = builder.reshape(flag.value, (sizes[0] if flag.per_row else 1, 1, 1, sizes[-1]))
    mask = builder.cast(mask, ir.DataType.BOOL)
    return mask if wanted else builder.op("Not", mask)


def _prove(scope: Scope, mask: ir.Value, sizes: Shape) -> Proof | None:
    elements = Elements(scope.builder.facts, sizes, unpadded=scope.generating)
    pending = [PairSet(nearest=0)] if sizes[2] == 1 else [PairSet(farthest=-1), PairSet(nearest=0)]
    seen: list[PairSet] = []
    hidden: list[PairSet] = []
    while pending:
        if len(pending) + len(seen) + len(hidden) > _MAX_CASES:
            return None
        case = pending.pop()
        try:
            element = elements.of(mask, case)
        except Undecided as split:
            pending += split.cases
            continue
        except WRONG_GRAPH:
            return None
        if isinstance(element, bool | np.bool_):
            (seen if element else hidden).append(case)
        elif element == 0 or element <= HIDES:
            (seen if element == 0 else hidden).append(case)
        else:
            return None
    proof = _simplest(seen, hidden) if seen else None
    if proof is None or (proof.causal and not at_least(sizes[3], sizes[2])):
        return None
    scope.notes.binary_inputs.update(elements.binary_inputs)
    return proof


def _simplest(seen: Sequence[PairSet], hidden: Sequence[PairSet]) -> Proof | None:
    """The tightest rule that lets every seen case through is the mask, if it lets no hidden one through."""
    nearest, farthest = min(case.nearest for case in seen), max(case.farthest for case in seen)
    flags = {
        flag: truth
        for flag, truth in seen[0].truths.items()
        if isinstance(flag, KeyFlag) and all(case.truths.get(flag) == truth for case in seen)
    }
    for case in hidden:
        flagged = any(case.truths.get(flag, truth) != truth for flag, truth in flags.items())
        if not flagged and case.farthest >= nearest and case.nearest <= farthest:
            return None
    if nearest != 0 and (nearest, farthest) != (-math.inf, math.inf):
        return None
    return Proof(nearest == 0, None if farthest == math.inf else int(farthest) + 1, flags)
