"""From the operands of an attention, however it was written, back to the cache and the step's own tokens.

    new keys -> RoPE -> Concat(past, .) -> present -> repeat heads -> scale -> transpose -> attention

All of that which can be followed moves into the fused node. Where the trail ends early, the node takes
its operand from there, and the rest stays in the graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from edgeattn.graph import layout, masks, rope
from edgeattn.graph.facts import Facts
from edgeattn.graph.layout import BATCH, BY_HEAD, BY_TOKEN, CHANNEL, HEAD, TOKEN, View
from edgeattn.graph.nodes import FLOATS, NoMatch, attribute, label, made_by
from edgeattn.graph.ports import input_behind, output_ahead
from edgeattn.graph.site import Scope, Site
from edgeattn.program.manifest import Attention, Cache


@dataclass(frozen=True)
class Operands:
    node: ir.Node
    form: str
    q: View
    k: View
    """All the keys, the past's too."""
    v: View
    result: View
    scale: float
    softcap: float | None = None
    masks: Sequence[ir.Value] = ()
    outputs: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """For each value that the form built in place of another output of its node, that output."""
    biases: Sequence[ir.Value] = ()
    """Added to the scores, however low they are."""


class _Held(NamedTuple):
    """Keys or values, at the point of their trail where a cache can take over."""

    kind: str
    whole: View
    new: View | None
    past: ir.Value | None = None
    present: ir.Value | None = None


def site(scope: Scope, found: Operands) -> Site:
    builder, facts = scope.builder, scope.builder.facts
    if any(facts[each.value].dtype not in FLOATS for each in (found.q, found.k, found.v)):
        raise NoMatch("its operands are not float32, float16 or bfloat16")
    keys, values = _held_together(scope, found)
    q, k, v = _earliest(facts, found.q, exact=False), keys.new, values.new
    scale, turn = found.scale * keys.whole.scale, None
    if k is not None and v is not None:
        k, v = (_earliest(facts, replace(each, scale=1), exact=True) for each in (k, v))
        if before := rope.shared(builder, q, k):
            q, k, turn = (
                _earliest(facts, before[0], exact=False),
                _earliest(facts, before[1], exact=True),
                before[2],
            )

    heads, kv_heads, dim, value_dim = fixed = [
        each.size(label)
        for each, label in ((q, HEAD), (keys.whole, HEAD), (q, CHANNEL), (values.whole, CHANNEL))
    ]
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        raise NoMatch(f"its number of heads is not fixed: {fixed[0]}")
    if not (isinstance(dim, int) and isinstance(value_dim, int)):
        raise NoMatch("its head size is not fixed")
    sizes = (q.size(BATCH), heads, q.size(TOKEN), keys.whole.size(TOKEN))
    masking = masks.combine(scope, found.masks, found.biases, sizes)
    packed = _packed(facts, q, k, v) if dim == value_dim else None
    dtype = facts[keys.past or keys.present].dtype or facts[keys.whole.value].dtype
    attention = Attention(
        label(found.node),
        found.form,
        heads,
        kv_heads,
        dim,
        value_dim,
        scale * q.scale,
        dtype=dtype.numpy().name if dtype else "float32",
        causal=masking.causal,
        window=masking.window,
        softcap=found.softcap,
        rope_dim=turn.dim if turn else 0,
        interleaved=bool(turn and turn.interleaved),
        packed=packed is not None,
        mask=masking.kind,
        past=(str(keys.past.name), str(values.past.name)) if keys.past and values.past else None,
        present=(scope.output_names[keys.present], scope.output_names[values.present])
        if keys.present and values.present
        else None,
    )
    result = [
        each for each in layout.results(facts, found.result) if each.stands_for(found.result, grouped=False)
    ][-1]
    inputs = [None if each is None or packed else layout.by_token(builder, each) for each in (k, v)]
    return Site(
        attention,
        Cache(keys.kind),  # type: ignore[arg-type]
        (q.size(BATCH), q.size(TOKEN), keys.whole.size(TOKEN)),
        result.value,
        lambda out: layout.from_by_token(builder, out, result),
        packed or layout.by_token(builder, q),
        inputs[0],
        inputs[1],
        masking.tensor,
        (turn.cos, turn.sin) if turn else None,
        tuple(each.present for each in (keys, values) if each.present),
        {old: new for new, old in found.outputs.items()},
    )


def _earliest(facts: Facts, view: View, *, exact: bool) -> View:
    trail = [
        each for each in layout.sources(facts, view, exact=exact) if each.stands_for(view, grouped=False)
    ]
    if not trail:
        raise NoMatch("its heads lie scattered")
    return next((each for each in reversed(trail) if each.in_order(BY_TOKEN)), trail[-1])


def _held_together(scope: Scope, found: Operands) -> tuple[_Held, _Held]:
    """The most that keys and values agree on. A cache comes first, and then the fewest heads."""
    facts = scope.builder.facts
    keys = _trail(scope, found, list(layout.sources(facts, found.k, exact=False)))
    values = _trail(
        scope, found, [each for each in layout.sources(facts, found.v, exact=False) if each.scale == 1]
    )
    for k in keys:
        for v in values:
            agree = k.kind == v.kind and k.whole.size(HEAD) == v.whole.size(HEAD)
            if agree and (k.kind == "scratch" or (k.past or k.present) is not (v.past or v.present)):
                return k, v
    raise NoMatch("its keys and values differ in their heads, or are shared across the batch")


def _trail(scope: Scope, found: Operands, views: Sequence[View]) -> list[_Held]:
    facts, q = scope.builder.facts, found.q
    owned, plain = [], []
    private = True
    for view in views:
        original = found.outputs.get(view.value)
        output = output_ahead(original or view.value)
        readers = {each for each in view.value.consumers() if each.outputs[0] is not output}
        private &= len(readers - {found.node}) <= 1
        if original is not None:
            private &= all(each.outputs[0] is output for each in original.consumers())
        whole = replace(views[0], layout=_with_heads_of(q, views[0]))
        if (view.size(BATCH) == 1) != (q.size(BATCH) == 1) or not view.stands_for(whole, grouped=True):
            continue
        plain.append(_Held("scratch", view, view))
        past, join = input_behind(facts, view.value), made_by(view.value, "Concat")
        if past is not None and str(past.name).startswith("past") and view.has_axes(BY_HEAD):
            owned.append(_Held("fixed", view, None, past))
        elif join and len(join.inputs) == 2 and attribute(join, "axis") in (2, -2) and view.has_axes(BY_HEAD):
            past, new = input_behind(facts, join.inputs[0]), join.inputs[1]
            if private and past is not None and new is not None and output in scope.output_names:
                sizes = [facts.shape(new, 4)[2] if each == TOKEN else view.size(each) for each in BY_HEAD]
                step = View.of(facts, new, BY_HEAD, shape=tuple(sizes))
                owned.append(_Held("growing", view, step, past, output))
        elif present := _present_beside(scope, view, original):
            owned.append(_Held("fresh", view, view, None, present))
    return owned + plain[::-1] if scope.output_names else plain[::-1]


def _with_heads_of(q: View, view: View) -> layout.Layout:
    rest = tuple(factor for factor in view.factors if factor.label != HEAD)
    return ((layout.Factor(HEAD, q.size(HEAD)),), rest)


def _present_beside(scope: Scope, view: View, original: ir.Value | None) -> ir.Value | None:
    """A model's first step has no past, and gives its keys as the present, perhaps by another Transpose."""
    facts = scope.builder.facts
    turned = (
        layout.after(facts, view, each) for each in view.value.consumers() if each.op_type == "Transpose"
    )
    for each in (replace(view, value=original or view.value), *turned):
        output = output_ahead(each.value) if each is not None and each.has_axes(BY_HEAD) else None
        if output is not None and scope.output_names.get(output, "").startswith("present"):
            return output
    return None


def _packed(facts: Facts, q: View, k: View | None, v: View | None) -> ir.Value | None:
    """The tensor that a Split cuts into these three."""
    split = made_by(q.value, "Split")
    if k is None or v is None or split is None or attribute(split, "axis") not in (2, -1):
        return None
    whole = list(split.outputs) == [q.value, k.value, v.value]
    return split.inputs[0] if whole and all(each.has_axes(("b", "t", "hc")) for each in (q, k, v)) else None
