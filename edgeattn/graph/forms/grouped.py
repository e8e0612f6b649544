"""com.microsoft.GroupQueryAttention, which holds RoPE, the cache and the causal mask.

q, k, v (or all three in q) --+
past key, past value ---------+--> GroupQueryAttention --> out, present key, present value
ReduceSum(mask) - 1 ----------+
cos table, sin table ---------+
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from edgeattn.graph import rope
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts, Shape
from edgeattn.graph.forms import seqlens
from edgeattn.graph.layout import BY_TOKEN, View
from edgeattn.graph.nodes import (
    FLOATS,
    NoMatch,
    attribute,
    label,
    only_reader,
    optional,
    required,
    used_output,
)
from edgeattn.graph.ports import input_behind, output_ahead
from edgeattn.graph.rope import table_rows
from edgeattn.graph.schemas import is_on
from edgeattn.graph.site import Scope, Site
from edgeattn.graph.sizes import Size, divide, product, symbol
from edgeattn.program.manifest import FIRST_PROMPT, POSITIONS, REAL_KEYS, Attention, Cache

# The op's inputs.
_LENGTHS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINKS = 5, 6, 7, 8, 9, 10, 11
_Q_NORM, _K_NORM, _QUERY_LENGTHS = 14, 15, 16


def match(scope: Scope, node: ir.Node) -> Site:
    builder, facts = scope.builder, scope.builder.facts
    if used_output(node, 3):
        raise NoMatch("its scores are also an output")
    if {attribute(node, f"{each}_quant_type", "NONE") for each in "kv"} != {"NONE"}:
        raise NoMatch("the graph quantizes its own cache")
    if any(node.inputs[_QUERY_LENGTHS:]):
        raise NoMatch("it takes query_seqlens")
    window, causal = attribute(node, "local_window_size", -1), attribute(node, "causal", 1) == 1
    if window == 0:
        raise NoMatch("its window of 0 hides every key")
    if scope.generating and not causal:
        raise NoMatch("it is not causal")

    q, k, v = required(node, 0), optional(node, 1), optional(node, 2)
    heads, kv_heads = attribute(node, "num_heads", 0), attribute(node, "kv_num_heads", 0)
    batch, tokens, width = facts.shape(q, 3)
    dim = divide(width, heads if k else heads + 2 * kv_heads)
    if not isinstance(dim, int) or dim < 1:
        raise NoMatch("its head size is not fixed")
    if k is not None and facts.shape(k, 3)[1] != tokens:
        raise NoMatch("its keys may be more or fewer than its queries")
    if optional(node, _Q_NORM) or optional(node, _K_NORM):
        if k is None:
            ends = [heads * dim, (heads + kv_heads) * dim, width]
            q, k, v = (builder.slice(q, 2, start, end) for start, end in zip([0, *ends], ends, strict=False))
        q = _norm(builder, node, "q", builder.reshape(q, (batch, tokens, heads, dim)), _Q_NORM)
        k = _norm(builder, node, "k", builder.reshape(k, (batch, tokens, kv_heads, dim)), _K_NORM)

    def by_token(x: ir.Value, count: int) -> View:
        return View.of(facts, x, BY_TOKEN, (batch, tokens, count, dim))

    angles, pairs, interleaved = None, 0, is_on(node, "rotary_interleaved")
    if is_on(node, "do_rotary"):
        positions = _positions(scope, optional(node, _POSITIONS), (batch, tokens))
        cos, sin = (table_rows(builder, required(node, each), positions) for each in (_COS, _SIN))
        angles, pairs = (cos, sin), _fixed(facts.shape(cos, 3)[2])
    elif k is not None and (before := rope.shared(builder, by_token(q, heads), by_token(k, kv_heads))):
        q, k, turn = before[0].value, before[1].value, before[2]
        angles, pairs, interleaved = (turn.cos, turn.sin), turn.dim // 2, turn.interleaved

    past, (presents, present) = _past(facts, node), _present(scope, node)
    sinks, fed_sinks = _sinks(scope, node, heads)
    cache, mask = Cache("packed"), optional(node, _BIAS)
    softcap = max(attribute(node, "softcap", 0), 0) or None
    if not scope.generating:
        if mask is not None and softcap is None and facts[mask].dtype == ir.DataType.FLOAT:
            mask = _lowest_hides(builder, mask)
        cache = seqlens.cache(scope, required(node, _LENGTHS), required(node, _TOTAL), tokens)
        if not cache.from_mask and tokens != 1:
            mask = _without_padding(builder, mask, batch)
    attention = Attention(
        label(node),
        "GroupQueryAttention",
        heads,
        kv_heads,
        dim,
        dim,
        attribute(node, "scale") or dim**-0.5,
        dtype=_cache_type(facts, q, node, presents),
        causal=causal,
        window=window if window > 0 else None,
        softcap=softcap,
        sinks=sinks,
        rope_dim=2 * pairs,
        interleaved=interleaved,
        packed=k is None,
        mask="tensor" if optional(node, _BIAS) else "padding" if mask else "none",
        past=past,
        present=present,
        evicts=is_on(node, "sliding_window_cache"),
        fed_sinks=fed_sinks,
    )
    result = node.outputs[0]
    return Site(attention, cache, (batch, tokens), result, lambda out: out, q, k, v, mask, angles, presents)


def _fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise NoMatch("the width of its RoPE tables is not fixed")
    return size


def _norm(builder: Builder, node: ir.Node, which: str, x: ir.Value, weight: int) -> ir.Value:
    epsilon = attribute(node, f"{which}_norm_epsilon") or attribute(node, "qk_norm_epsilon", 1e-6)
    return builder.op("SimplifiedLayerNormalization", x, required(node, weight), axis=-1, epsilon=epsilon)


def _positions(scope: Scope, given: ir.Value | None, shape: Shape) -> ir.Value:
    """In a first prompt, every row counts on from the first of `given`, and the others are not read."""
    builder = scope.builder
    if given is None:
        return builder.input(POSITIONS, shape)
    if scope.generating:
        return given
    flat = builder.reshape(given, (product(builder.facts.shape(given)),))
    if builder.facts.shape(given) != shape:  # wider ones are read as if they were not
        given = builder.reshape(builder.slice(flat, 0, 0, product(shape)), shape)
    start = builder.op("Gather", flat, builder.constant(0))
    counted = builder.op("Add", builder.input(POSITIONS, shape), start)
    first_prompt = builder.cast(builder.input(FIRST_PROMPT, ()), ir.DataType.BOOL)
    return builder.op("Where", first_prompt, counted, given)


def _lowest_hides(builder: Builder, bias: ir.Value) -> ir.Value:
    """With -inf for the lowest float32, so that a query whose bias is all lowest gets zeros.

    onnxruntime's tiled kernel gives those. It runs with more than one key and no softcap.
    """
    keys = builder.op("Gather", builder.op("Shape", bias), builder.constant(-1))
    is_lowest = builder.op("Equal", bias, builder.constant(np.finfo(np.float32).min, np.float32))
    hidden = builder.op("And", is_lowest, builder.op("Greater", keys, builder.constant(1)))
    return builder.op("Where", hidden, builder.constant(-np.inf, np.float32), bias)


def _without_padding(builder: Builder, bias: ir.Value | None, batch: Size) -> ir.Value:
    """A mask of `bias` that also hides the keys of a first prompt's padding."""
    real = builder.input(REAL_KEYS, (batch, 1, 1, symbol(REAL_KEYS)))
    builder.facts.new_size(real, 3, REAL_KEYS)
    real = builder.cast(real, ir.DataType.BOOL)
    if bias is None:
        return real
    hidden = builder.constant(-np.inf, np.float32)
    return builder.op("Where", real, builder.cast(bias, ir.DataType.FLOAT), hidden)


def _sinks(scope: Scope, node: ir.Node, heads: int) -> tuple[tuple[float, ...] | None, str | None]:
    """`Attention.sinks` and `fed_sinks`."""
    facts, given, zeros = scope.builder.facts, optional(node, _SINKS), (0.0,) * heads
    if given is None:
        return zeros if is_on(node, "smooth_softmax") else None, None
    if not scope.generating and input_behind(facts, given) is given:
        return zeros, given.name
    if (sinks := facts.array(given)) is None or sinks.shape != (heads,):
        raise NoMatch("its head sinks are neither an input nor a constant for each head")
    return tuple(map(float, sinks)), None


def _cache_type(facts: Facts, q: ir.Value, node: ir.Node, presents: Sequence[ir.Value]) -> str:
    pasts = [each for index in (3, 4) if (each := input_behind(facts, optional(node, index)))]
    dtypes = {facts[each].dtype or each.dtype for each in (*pasts, *presents)} - {None}
    dtype, *others = dtypes or [facts[q].dtype]
    if others or dtype not in FLOATS:
        raise NoMatch("its past and present are not all of one float type")
    return str(dtype.numpy().name)


def _past(facts: Facts, node: ir.Node) -> tuple[str, str] | None:
    if optional(node, 3) is None:
        return None
    key, value = (input_behind(facts, optional(node, index)) for index in (3, 4))
    if key is None or value is None:
        raise NoMatch("its past is not an input of the model")
    return str(key.name), str(value.name)


def _present(scope: Scope, node: ir.Node) -> tuple[tuple[ir.Value, ...], tuple[str, str] | None]:
    used = [each for index in (1, 2) if (each := used_output(node, index))]
    if not used:
        return (), None
    ends = [output_ahead(each) for each in used if not each.uses() or only_reader(each)]
    outputs = tuple(each for each in ends if each is not None and each in scope.output_names)
    if len(outputs) != 2:
        raise NoMatch("its present is read inside the graph")
    return outputs, (scope.output_names[outputs[0]], scope.output_names[outputs[1]])
