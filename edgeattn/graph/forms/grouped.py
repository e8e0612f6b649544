"""com.microsoft.GroupQueryAttention, which holds RoPE, the cache and the causal mask.

q, k, v (or all three in q) --+
past key, past value ---------+--> GroupQueryAttention --> out, present key, present value
ReduceSum(mask) - 1 ----------+
cos table, sin table ---------+
"""

import onnx_ir as ir

from edgeattn.graph import rope
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts
from edgeattn.graph.layout import BY_TOKEN, View
from edgeattn.graph.manifest import POSITIONS, Attention, Cache
from edgeattn.graph.nodes import (
    RESHAPES,
    NoMatch,
    attribute,
    behind,
    label,
    made_by,
    only_reader,
    optional,
    required,
    subgraphs,
    used_output,
)
from edgeattn.graph.ports import input_behind, output_ahead
from edgeattn.graph.site import Scope, Site
from edgeattn.graph.sizes import Size, divide, symbol, symbols_of

# The op's inputs.
_LENGTHS, _COS, _SIN, _POSITIONS, _BIAS, _SINKS = 5, 7, 8, 9, 10, 11
_Q_NORM, _K_NORM, _QUERY_LENGTHS = 14, 15, 16


def match(scope: Scope, node: ir.Node) -> Site:
    builder, facts = scope.builder, scope.builder.facts
    if used_output(node, 3):
        raise NoMatch("its scores are also an output")
    if {attribute(node, f"{each}_quant_type", "NONE") for each in "kv"} != {"NONE"}:
        raise NoMatch("the graph quantises its own cache")
    if any(node.inputs[_QUERY_LENGTHS:]):
        raise NoMatch("it takes query_seqlens")

    q, k, v = required(node, 0), optional(node, 1), optional(node, 2)
    heads, kv_heads = attribute(node, "num_heads", 0), attribute(node, "kv_num_heads", 0)
    batch, tokens, width = facts.shape(q, 3)
    dim = divide(width, heads if k else heads + 2 * kv_heads)
    if not isinstance(dim, int) or dim < 1:
        raise NoMatch("its head size is not fixed")
    if k is not None and facts.shape(k, 3)[1] != tokens:
        raise NoMatch("its keys may be more or fewer than its queries")
    if optional(node, _Q_NORM):
        if k is None:
            ends = [heads * dim, (heads + kv_heads) * dim, width]
            q, k, v = (builder.slice(q, 2, start, end) for start, end in zip([0, *ends], ends, strict=False))
        q = _norm(builder, node, "q", builder.reshape(q, (batch, tokens, heads, dim)), _Q_NORM)
        k = _norm(builder, node, "k", builder.reshape(k, (batch, tokens, kv_heads, dim)), _K_NORM)

    def by_token(x: ir.Value, count: int) -> View:
        return View.of(facts, x, BY_TOKEN, (batch, tokens, count, dim))

    angles, pairs, interleaved = None, 0, bool(attribute(node, "rotary_interleaved"))
    if attribute(node, "do_rotary"):
        positions = optional(node, _POSITIONS) or builder.input(POSITIONS, (batch, tokens))
        cos, sin = (_rows(builder, required(node, each), positions) for each in (_COS, _SIN))
        angles, pairs = (cos, sin), _fixed(facts.shape(cos, 3)[2])
    elif k is not None and (before := rope.shared(builder, by_token(q, heads), by_token(k, kv_heads))):
        q, k, turn = before[0].value, before[1].value, before[2]
        angles, pairs, interleaved = (turn.cos, turn.sin), turn.dim // 2, turn.interleaved

    window = attribute(node, "local_window_size", -1)
    past, (presents, present) = _past(facts, node), _present(scope, node)
    dtype = facts[input_behind(facts, optional(node, 3)) or q].dtype
    attention = Attention(
        label(node),
        "GroupQueryAttention",
        heads,
        kv_heads,
        dim,
        dim,
        attribute(node, "scale") or dim**-0.5,
        dtype=dtype.numpy().name if dtype else "float32",
        causal=bool(attribute(node, "causal", 1)),
        window=window if window > 0 else None,
        softcap=attribute(node, "softcap") or None,
        sinks=_sinks(facts, node, heads),
        rope_dim=2 * pairs,
        interleaved=interleaved,
        packed=k is None,
        mask="tensor" if optional(node, _BIAS) else "none",
        past=past,
        present=present,
        evicts=bool(attribute(node, "sliding_window_cache")),
    )
    cache = Cache("packed") if scope.generating else _lengths(scope, node, tokens)
    return Site(
        attention,
        cache,
        (batch, tokens),
        node.outputs[0],
        lambda out: out,
        q,
        k,
        v,
        optional(node, _BIAS),
        angles,
        presents,
    )


def _fixed(size: Size) -> int:
    if not isinstance(size, int):
        raise NoMatch("the width of its RoPE tables is not fixed")
    return size


def _norm(builder: Builder, node: ir.Node, which: str, x: ir.Value, weight: int) -> ir.Value:
    epsilon = attribute(node, f"{which}_norm_epsilon") or attribute(node, "qk_norm_epsilon", 1e-6)
    return builder.op("SimplifiedLayerNormalization", x, required(node, weight), axis=-1, epsilon=epsilon)


def _rows(builder: Builder, table: ir.Value, positions: ir.Value) -> ir.Value:
    """Long-context models choose their table with an If, which would copy all of it at every step."""
    if choice := made_by(table, "If"):
        tensors = [builder.facts.tensor(branch.outputs[table.index() or 0]) for branch in subgraphs(choice)]
        if found := [each for each in tensors if each is not None and None not in tensors]:
            longest, rows = max(each.shape.numpy()[0] for each in found), {}
            for name, tensor in zip(choice.attributes, found, strict=True):
                last = tensor.shape.numpy()[0] - 1
                within = (
                    positions if last + 1 == longest else builder.op("Min", positions, builder.constant(last))
                )
                rows[name] = builder.op("Gather", builder.tensor(tensor), within)
            return builder.op("Where", choice.inputs[0], rows["then_branch"], rows["else_branch"])
    return builder.op("Gather", table, positions)


def _sinks(facts: Facts, node: ir.Node, heads: int) -> tuple[float, ...] | None:
    if optional(node, _SINKS) is None:
        return (0.0,) * heads if attribute(node, "smooth_softmax") == 1 else None
    if (sinks := facts.array(node.inputs[_SINKS])) is None or sinks.shape != (heads,):
        raise NoMatch("its head sinks are not a constant for each head")
    return tuple(map(float, sinks))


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


def _lengths(scope: Scope, node: ir.Node, tokens: Size) -> Cache:
    """The session plans the step before the graph runs, so it must find the lengths among the feeds."""
    facts = scope.builder.facts
    lengths = given = behind(required(node, _LENGTHS), "Cast", *RESHAPES)
    less_one = made_by(lengths, "Sub")
    if less_one and facts.number(less_one.inputs[1]) == 1:
        count = made_by(behind(less_one.inputs[0], "Cast", *RESHAPES), "ReduceSum")
        if count and facts.ints(count, 1, "axes") in ([1], [-1]):
            lengths = count.inputs[0]
            facts.shape(lengths, 2)
    fed = input_behind(facts, lengths)
    name = min(symbols_of(tokens), default="")
    counted, axis = facts.origins[name] if tokens == symbol(name) else (None, 0)
    if isinstance(tokens, int):
        inputs = facts.source.model.graph.inputs
        counted = next((each for each in inputs if (facts[each].shape or ())[1:2] == (tokens,)), None)
        axis = 1
    if fed is None or counted is None or input_behind(facts, counted) is None:
        raise NoMatch("its lengths come neither from the model's mask nor from an input")
    is_mask = lengths is not given
    if is_mask:
        scope.notes.binary_inputs.add(str(fed.name))
    return Cache("packed", str(fed.name), is_mask, (str(counted.name), axis))
