"""A model's smoothing factors: as its manifest stores them, and as ops of its program."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import Array, AttentionSpec
from edgeattn.op.smoothing import MAX_EXPONENT, packed_gain
from edgeattn.program.manifest import Manifest
from edgeattn.program.ops import Attend, Elementwise, Norm, Op, Program, operands, widths
from edgeattn.program.weights import Constants


def as_text(factors: Array | None) -> str:
    """An entry of `Manifest.smoothing`."""
    return "" if factors is None else np.log2(factors).astype(np.int8).tobytes().hex()


def stored_factors(manifest: Manifest, specs: Sequence[AttentionSpec]) -> list[Array | None]:
    """For each attention, and then each unfused layer. Only an int8 cache has any."""
    texts = manifest.smoothing or ("",) * len(specs)
    try:
        return [_parsed(*each) for each in zip(texts, specs, strict=True)]
    except ValueError:
        raise BadInput("the manifest's smoothing factors are damaged: prepare the model again") from None


def smoothed_program(
    program: Program, constants: Constants, specs: Sequence[AttentionSpec], factors: Sequence[Array | None]
) -> Program:
    """Its attentions get their queries and keys smoothed. Where a norm makes them, its gain does that."""
    if all(each is None for each in factors):
        return program
    routines = []
    for routine in program.routines:
        widths(routine, specs)
        readers = Counter(name for op in routine.ops.values() for name in operands(op))
        readers.update(each.source for each in routine.outputs.values())
        ops: dict[str, Op] = {}
        for name, op in routine.ops.items():
            if isinstance(op, Attend) and (own := factors[op.index]) is not None:
                gain, source = packed_gain(own, specs[op.index].heads, specs[op.index].value_dim), ops[op.x]
                if isinstance(source, Norm) and readers[op.x] == 1 and not (source.bias or source.residual):
                    gain *= constants.get(source.gain) if source.gain else 1
                    ops[op.x] = replace(source, gain=constants.add(gain))
                else:
                    ops[f"{name}/smoothed"] = Elementwise(op.x, gain=constants.add(gain))
                    op = replace(op, x=f"{name}/smoothed")
            ops[name] = op
        routines.append(replace(routine, ops=ops))
    return Program(tuple(routines))


def _parsed(text: str, spec: AttentionSpec) -> Array | None:
    if not text or spec.kv != "int8":
        return None
    exponents = np.frombuffer(bytes.fromhex(text), np.int8).reshape(spec.kv_heads, spec.head_dim)
    return np.exp2(exponents.clip(-MAX_EXPONENT, MAX_EXPONENT), dtype=np.float32)  # type: ignore[no-any-return]
