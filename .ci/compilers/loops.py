"""Instructions for each multiply-add in a kernel's inner loop, read from Adreno's or Mali's machine code."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# How many multiply-adds an instruction does, on whole numbers and on floats.
_DOTS = {"dp4acc": 4, "dp2acc": 2, "IDPADD": 4, "IDP.": 4}
_FLOATS = {"mad.f": 1, "FMA.f32": 1, "FMA.v2f16": 2}


class Instruction(NamedTuple):
    name: str
    repeats: int = 1
    waits: int = 0
    """Adreno's no-ops that ride on it. They take issue slots, and so count."""
    target: int | None = None
    """Where it jumps."""


def instructions_per_multiply_add(vendor: str, code: str) -> float | None:
    """Of the loop whose own body multiplies most. If it has integer dot products, only those are credited."""
    if vendor not in _READERS:
        return None
    program = list(_READERS[vendor](code))
    ends = {
        each.target: at for at, each in enumerate(program) if each.target is not None and each.target <= at
    }
    spans = [set(range(first, last + 1)) for first, last in ends.items()]
    bodies = [[program[at] for at in span.difference(*(x for x in spans if x < span))] for span in spans]
    for weights in (_DOTS, _FLOATS):
        if bodies and (work := _work(body := max(bodies, key=lambda x: _work(x, weights)), weights)):
            return sum(each.repeats + each.waits for each in body) / work
    return None


def _work(body: list[Instruction], weights: dict[str, int]) -> int:
    return sum(x.repeats * count for x in body for name, count in weights.items() if x.name.startswith(name))


def _adreno(code: str) -> Iterator[Instruction]:
    """Such as `(sy)(rpt2)mad.f32 ...` and `br p0.x, #l44`. A label is named for its place."""
    for flags, name, rest in re.findall(r"^((?:\(\w+\) ?)*)([a-z][\w.]*)( .*)?$", code, re.MULTILINE):
        repeats, waits = (
            int(found[1]) if (found := re.search(rf"{x}(\d)", flags)) else 0 for x in ("rpt", "nop")
        )
        label = re.search(r"#l(\d+)", rest)
        yield Instruction(name, 1 + repeats, waits, int(label[1]) if label else None)


def _mali(code: str) -> Iterator[Instruction]:
    """Such as `BRANCHZ.eq 0x0, offset:-77`, which counts from the next instruction."""
    for at, (name, rest) in enumerate(re.findall(r"^ +([A-Z]\S*)(.*)$", code, re.MULTILINE)):
        offset = name.startswith("BRANCH") and re.search(r"offset:(-?\d+)", rest)
        yield Instruction(name, target=at + 1 + int(offset[1]) if offset else None)


_READERS = {"qualcomm": _adreno, "arm": _mali}
