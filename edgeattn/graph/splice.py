"""Put a fused node in the place of a matched attention."""

import numpy as np
import onnx_ir as ir

from edgeattn.graph import tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Fact, Facts, Shape
from edgeattn.graph.nodes import kind
from edgeattn.graph.site import Site
from edgeattn.graph.sizes import symbols_of
from edgeattn.program.manifest import DOMAIN, OP, SHAPE_OF, TICKET


def splice(builder: Builder, site: Site, index: int) -> None:
    """If this raises, it has only added nodes."""
    facts = builder.facts
    result = site.finish(builder.cast(_fused_node(builder, site, index), facts[site.result].dtype))
    for present in site.presents:
        _drop_output(builder, present)
    _replace(facts, site.result, result)
    for old, new in site.also_replaced.items():
        if old.is_graph_output() or (old.uses() and not site.presents):
            _replace(facts, old, builder.copy(new))
    tidy.remove_if_dead(each.producer() for each in (site.result, *site.presents))


def drop_inputs(builder: Builder, pasts: set[str]) -> None:
    """Those that nothing reads. Of a past that a cache stands for, the graph may still want the shape."""
    for value in list(builder.graph.inputs):
        for reader in value.consumers() if value.name in pasts else ():
            shape = reader.outputs[0]
            if kind(reader) == "Shape" and not reader.attributes and not shape.is_graph_output():
                shape.replace_all_uses_with(
                    builder.input(f"{SHAPE_OF}{value.name}", builder.facts.shape(shape))
                )
                tidy.remove_if_dead([reader])
        if not (value.uses() or value.is_graph_output() or value.is_initializer()):
            builder.graph.inputs.remove(value)


def _fused_node(builder: Builder, site: Site, index: int) -> ir.Value:
    def wide(value: ir.Value | None) -> ir.Value | None:
        return None if value is None else builder.cast(value, ir.DataType.FLOAT)

    facts = builder.facts
    masks = (site.mask, None) if facts[site.mask].dtype == ir.DataType.BOOL else (None, wide(site.mask))
    inputs = [*map(wide, (site.q, site.k, site.v)), *masks, *map(wide, site.angles or ())]
    while inputs[-1] is None:
        inputs.pop()
    out = builder.op(OP, builder.input(TICKET, ()), *inputs, domain=DOMAIN, index=index)
    shape = (*site.sizes[:2], site.attention.heads * site.attention.value_dim)
    facts.known[out] = Fact(ir.DataType.FLOAT, shape)
    out.dtype, out.shape = ir.DataType.FLOAT, _declared(facts, shape)
    return out


def _declared(facts: Facts, shape: Shape) -> ir.Shape:
    """Some of onnxruntime's own fusions want to know that sizes stay the same across our node."""
    sizes: list[int | str | None] = []
    for size in shape:
        value, axis = facts.origins.get(str(size), (None, 0))
        named = value.shape[axis] if value is not None and value.is_graph_input() and value.shape else None
        sizes.append(size if isinstance(size, int) else getattr(named, "value", None))
    return ir.Shape(sizes)


def _replace(facts: Facts, old: ir.Value, new: ir.Value) -> None:
    if old.is_graph_output():
        new.name, old.name = old.name, new.name
        new.type, new.shape = old.type or new.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    for axis, size in enumerate(facts[old].shape or ()):
        for name in symbols_of(size):
            if facts.origins[name][0] is old:
                facts.origins[name] = (new, axis)


def _drop_output(builder: Builder, present: ir.Value) -> None:
    outputs, facts = builder.graph.outputs, builder.facts
    if builder.graph is facts.source.model.graph:
        outputs[:] = [each for each in outputs if each is not present]  # it may be listed twice
        return
    # An If keeps its outputs, which its other branch may need. This branch gives an empty tensor.
    dtype = facts[present].dtype or present.dtype or ir.DataType.FLOAT
    empty = builder.copy(builder.constant(np.empty((0, 0, 0, 0)), dtype.numpy()))
    empty.dtype = dtype
    outputs[outputs.index(present)] = empty
    for value in facts.source.model.graph.outputs:
        if kind(value.producer()) == "If":
            value.shape = None
