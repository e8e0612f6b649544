"""What the attention ops do inside themselves, written out so that operands.py can take it from there."""

import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.layout import BY_HEAD, BY_TOKEN, View
from edgeattn.graph.nodes import NoMatch
from edgeattn.graph.sizes import Size, divide


def by_head(builder: Builder, x: ir.Value, heads: int | None) -> ir.Value:
    """(batch, tokens, heads * dim) as (batch, heads, tokens, dim), unless it is that already."""
    shape = builder.facts.shape(x)
    if len(shape) == 4:
        return x
    batch, tokens, width = builder.facts.shape(x, 3)
    if not heads or (dim := divide(width, heads)) is None:
        raise NoMatch("its inputs do not divide into its heads")
    return builder.transpose(builder.reshape(x, (batch, tokens, heads, dim)), (0, 2, 1, 3))


def after_past(builder: Builder, past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None else builder.op("Concat", past, new, axis=2)


def views(builder: Builder, q: ir.Value, k: ir.Value, v: ir.Value, result: ir.Value, rank: int) -> list[View]:
    """q, k and v are `by_head`, as is a result of rank 4. One of rank 3 is by token."""
    facts = builder.facts
    batch, heads, queries, _ = facts.shape(q, 4)
    found = [View.of(facts, q, BY_HEAD)]
    for x in (k, v):
        view, group = View.of(facts, x, BY_HEAD), divide(heads, facts.shape(x, 4)[1])
        if group is None:
            raise NoMatch("its heads are not a multiple of its kv heads")
        axes = (view.layout[0], tuple(each._replace(unit=group) for each in view.layout[1]), *view.layout[2:])
        found.append(View(x, axes))
    dim = facts.shape(v)[3]
    if rank == 4:
        return [*found, View.of(facts, result, BY_HEAD, shape=(batch, heads, queries, dim))]
    sizes = (batch, queries, heads, dim)
    return [*found, View.of(facts, result, BY_TOKEN, sizes, shape=(batch, queries, heads * dim))]


def four_axes(builder: Builder, mask: ir.Value) -> ir.Value:
    shape = builder.facts.shape(mask)
    return builder.reshape(mask, (1,) * (4 - len(shape)) + shape)


def before(builder: Builder, keys: Size, ends: ir.Value) -> ir.Value:
    """bool (batch, 1, 1, keys): the keys before each row's end."""
    return builder.op("Less", builder.positions(keys), per_row(builder, ends))


def per_row(builder: Builder, numbers: ir.Value) -> ir.Value:
    (batch,) = builder.facts.shape(numbers, 1)
    return builder.reshape(builder.cast(numbers, ir.DataType.INT64), (batch, 1, 1, 1))


def band(
    builder: Builder, queries: Size, keys: Size, first: ir.Value, behind: int | None, ahead: int | None
) -> ir.Value:
    """A bool mask of the keys that are so near to each query. The first query stands at `first`."""
    rows = builder.reshape(builder.positions(queries), (1, 1, queries, 1))
    distance = builder.op("Sub", builder.op("Add", rows, first), builder.positions(keys))
    limits = [("Less", behind + 1)] if behind is not None else []
    limits += [("Greater", -ahead - 1)] if ahead is not None else []
    return builder.chain("And", (builder.op(op, distance, builder.constant(limit)) for op, limit in limits))
