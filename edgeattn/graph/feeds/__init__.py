"""Turn a program's host graph into `Feeds`, where the two can be proved equal. It needs only NumPy.

The graph is evaluated on symbols (`terms`, `evaluation`), once for each side of the RoPE switch. Each output
must come out as an index or as RoPE's angles. Tables of angles are replaced by their frequencies (`tables`).
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.graph.feeds import terms
from edgeattn.graph.feeds.evaluation import UNPROVEN, Value, evaluate
from edgeattn.graph.feeds.tables import fit_waves
from edgeattn.graph.messages import read_graph
from edgeattn.op import Array
from edgeattn.program import manifest as names
from edgeattn.program.feeds import Feeds, Indices, Table, Wave, check_feeds
from edgeattn.program.fused import Lowered
from edgeattn.program.manifest import Manifest
from edgeattn.program.ops import Attend, Gather, Input, Routine, operands
from edgeattn.program.weights import Files


def derive_feeds(lowered: Lowered, manifest: Manifest) -> Feeds | None:
    """None unless they can stand in for the host graph.

    With them, a token's result depends only on its own sequence, so a step may mix sequences.
    """
    switch = manifest.generation.rope_switch if manifest.generation else None
    routines = lowered.program().routines
    files = Files(Path(manifest.weights_folder), lowered.constants, manifest.weights)
    try:
        (routine,) = routines
        feeds = _derive(routine, files, switch, manifest.context_length or math.inf)
        check_feeds(feeds, files)
    except UNPROVEN:
        return None
    return feeds


def _derive(routine: Routine, files: Files, switch: int | None, context: float) -> Feeds:
    ops = routine.ops.values()
    if any(isinstance(op, Input) or (isinstance(op, Attend) and op.mask) for op in ops):
        raise ValueError("the host gives rows or a mask")
    gathers = [op for op in ops if isinstance(op, Gather)]
    rotations = dict.fromkeys(op.angles for op in ops if isinstance(op, Attend) and op.angles)
    nodes, _ = read_graph(files.read(routine.host).tobytes())

    def side(shortest: int, longest: float) -> Feeds:
        values = evaluate(nodes, _inputs(shortest, longest), files, routine.host.offset)
        indices = {op.indices: _indices(values[op.indices]) for op in gathers}
        if any(bool(operands(op)) != (indices[op.indices] == Indices("rows")) for op in gathers):
            raise ValueError("rows move between tokens")
        angles: dict[str, Wave | Table] = {}
        for cos, sin in rotations:
            angles[cos], angles[sin] = _angles(_row(values[cos]), _row(values[sin]), longest)
        return Feeds(indices, angles)

    if switch is None or switch >= context:
        return side(1, context)
    short, long = side(1, switch), side(switch + 1, context)
    if short.indices != long.indices:
        raise ValueError("an index depends on the sequence's length")
    return replace(short, beyond={name: x for name, x in long.angles.items() if x != short.angles[name]})


def _inputs(shortest: int, longest: float) -> dict[str, Value]:
    """Those of a host graph, for a sequence whose length is in this range."""

    def of_tokens(index: terms.Index) -> Value:
        return Value(np.array([[index]]), "int64", -1, "tokens")

    return {
        names.INPUT_IDS: of_tokens(terms.Index("ids")),
        names.POSITIONS: of_tokens(terms.Index("positions", longest - 1)),
        names.POSITION_IDS: of_tokens(terms.Index("positions", longest - 1)),
        names.ROWS: Value(np.array([terms.Index("rows")]), "int64", -1, "rows"),
        names.LENGTH: Value(np.array(terms.Length(shortest, longest)), "int64"),
    }


def _row(value: Value) -> list[Any]:
    """A token's elements, where the tokens lie end to end."""
    if value.axis is None or math.prod(value.elements.shape[: value.axis]) != 1:
        raise ValueError("it does not have a row for each token")
    return list(value.elements.flat)


def _indices(value: Value) -> Indices:
    match _row(value):
        case [terms.Index() as index] if (index.source == "rows") == (value.count == "rows"):
            return Indices(index.source, index.offset, index.divisor)
    raise ValueError("it is no input plus an offset")


def _angles(cos: list[Any], sin: list[Any], longest: float) -> tuple[Wave | Table, Wave | Table]:
    if not all(isinstance(each, terms.Cell) for each in (*cos, *sin)):
        return _wave(cos), _wave(sin)
    tables = [_reachable(row, longest) for row in (cos, sin)]
    return fit_waves(*tables) or (_table(cos, len(tables[0])), _table(sin, len(tables[1])))


def _wave(row: list[Any]) -> Wave:
    if not all(isinstance(each, terms.Sinusoid) and math.isfinite(each.angle.frequency) for each in row):
        raise ValueError("it is no cosine or sine of the position")
    ((function, scale, rounds),) = {(each.function, each.scale, each.angle.rounds) for each in row}
    frequencies = tuple(each.angle.frequency for each in row)
    return Wave(function, frequencies, scale, rounds)


def _reachable(row: list[terms.Cell], longest: float) -> Array:
    """The part of the table that a sequence can look up: (positions, pairs)."""
    table, offset = row[0].table, row[0].offset
    if any(x.table is not table or (x.offset, x.column) != (offset, at) for at, x in enumerate(row)):
        raise ValueError("it is not the start of one table's row")
    return table[offset : int(min(offset + longest, len(table))), : len(row)]


def _table(row: list[terms.Cell], positions: int) -> Table:
    stored, offset = row[0].stored, row[0].offset
    if stored is None or not positions:
        raise ValueError("the table is not in a file")
    return Table(stored.rows(offset, offset + positions), len(row))
