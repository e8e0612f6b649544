"""Fuse a model: learn its facts, tidy it, then offer each node to the form that knows its op."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgeattn.errors import BadInput
from edgeattn.graph import tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.context import context_length
from edgeattn.graph.facts import Fact, Facts
from edgeattn.graph.forms import FORMS
from edgeattn.graph.inference import learn
from edgeattn.graph.manifest import DOMAIN, OP, SHAPE_OF, TICKET, Attention, Fused, Left, Manifest
from edgeattn.graph.nodes import NoMatch, kind, label, subgraphs
from edgeattn.graph.ports import Ports
from edgeattn.graph.site import Scope, Site
from edgeattn.graph.source import Source

_OLDEST_OPSET = 11


class Rewrite:
    def __init__(self, source: Source, *, generating: bool) -> None:
        self.source = source
        self.graph = source.model.graph
        self.facts = Facts(source)
        self.ports = Ports(self.facts, one_row=generating)
        self.builder = Builder(self.facts, self.graph)
        self.attentions: list[Attention] = []
        self.left: list[Left] = []
        self._generating = generating
        self._caches: dict[tuple[object, ...], list[Attention]] = {}
        self._binary_inputs: set[str] = set()

    def analyse(self) -> None:
        self._analyse(self.builder)
        tidy.remove_dead(self.graph)

    def fuse(self) -> None:
        self._fuse(self.builder, {each: str(each.name) for each in self.graph.outputs})

    def finish(self) -> Fused:
        tidy.remove_dead(self.graph)
        owned = {name for each in self.attentions for name in each.past or ()}
        self._drop_inputs(owned)
        self.source.model.opset_imports[DOMAIN] = 1
        manifest = Manifest(
            tuple(self.attentions),
            tuple(key[0] for key in self._caches),  # type: ignore[misc]
            tuple(self.left),
            *self.ports.described,
            weights_folder=str(self.source.folder),
            weights=self.source.weights,
            context_length=context_length(self.facts, self.ports),
            agreements=tuple(each for each in self.ports.agreements if each.size[0] not in owned),
            binary_inputs=tuple(sorted(self._binary_inputs)),
        )
        return Fused(ir.serde.serialize_model(self.source.model).SerializeToString(), manifest)

    def _analyse(self, builder: Builder) -> None:
        for node in list(builder.graph):
            for inner in self._inside(node):
                for value in inner.graph.inputs:
                    if value.shape is not None:
                        sizes = (self.facts.new_size(value, axis) for axis in range(len(value.shape)))
                        self.facts.known[value] = Fact(value.dtype, tuple(sizes))
                self._analyse(inner)
            learn(self.facts, node)
            if self.facts.opset >= _OLDEST_OPSET:
                tidy.simplify(builder, node)

    def _inside(self, node: ir.Node) -> Iterator[Builder]:
        for graph in subgraphs(node):
            with self.ports.inside(node, graph):
                yield Builder(self.facts, graph)

    def _fuse(self, builder: Builder, output_names: dict[ir.Value, str]) -> None:
        scope = Scope(builder, output_names, self._generating, self._binary_inputs)
        for node in list(builder.graph):
            if node.graph is None:
                continue
            for inner in self._inside(node):
                pairs = zip(inner.graph.outputs, node.outputs, strict=False) if kind(node) == "If" else ()
                self._fuse(
                    inner, {a: output_names[b] for a, b in pairs if b in output_names and not b.uses()}
                )
            if form := FORMS.get(kind(node)):
                builder.added.clear()
                try:
                    if site := form(scope, node):
                        self._replace(scope, site)
                except (NoMatch, BadInput) as reason:
                    self.left.append(Left(label(node), str(reason)))
                except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                    self.left.append(Left(label(node), "its inputs or attributes do not fit together"))
                tidy.remove_if_dead(builder.added)

    def _replace(self, scope: Scope, site: Site) -> None:
        builder, found = scope.builder, site.attention
        if self.facts.opset < _OLDEST_OPSET:
            raise NoMatch(
                f"the model has opset {self.facts.opset}, and fusing needs {_OLDEST_OPSET} or later"
            )
        if self._generating:
            found = replace(found, causal=True)
        found.spec("float32")

        def wide(value: ir.Value | None) -> ir.Value | None:
            return None if value is None else builder.cast(value, ir.DataType.FLOAT)

        masks = (
            (site.mask, None) if self.facts[site.mask].dtype == ir.DataType.BOOL else (None, wide(site.mask))
        )
        inputs = [*map(wide, (site.q, site.k, site.v)), *masks, *map(wide, site.angles or ())]
        while inputs[-1] is None:
            inputs.pop()
        out = builder.op(OP, builder.input(TICKET, ()), *inputs, domain=DOMAIN, index=len(self.attentions))
        shape = (*self.facts.shape(site.q)[:2], found.heads * found.value_dim)
        self.facts.known[out] = Fact(ir.DataType.FLOAT, shape)
        out.dtype, out.shape = ir.DataType.FLOAT, self._declared(shape)
        result = site.finish(builder.cast(out, self.facts[site.result].dtype))

        # Nothing can fail from here on.
        key = (
            site.cache,
            builder.graph,
            site.keys,
            found.kv_heads,
            found.head_dim,
            found.value_dim,
            found.dtype,
        )
        group = self._caches.setdefault(key, [])
        layer = 0 if site.cache.kind == "scratch" else len(group)
        group.append(found)
        self.attentions.append(replace(found, cache=list(self._caches).index(key), layer=layer))
        if site.result.is_graph_output():
            result.name, site.result.name = site.result.name, result.name
            result.type, result.shape = site.result.type, site.result.shape
        site.result.replace_all_uses_with(result, replace_graph_outputs=True)
        for present in site.presents:
            self._drop_output(builder, present)
        tidy.remove_if_dead(each.producer() for each in (site.result, *site.presents))

    def _declared(self, shape: tuple[object, ...]) -> ir.Shape:
        """Some of onnxruntime's own fusions want to know that sizes stay the same across our node."""
        sizes: list[int | str | None] = []
        for size in shape:
            value, axis = self.facts.origins.get(str(size), (None, 0))
            named = value.shape[axis] if value is not None and value.shape is not None else None
            sizes.append(size if isinstance(size, int) else getattr(named, "value", None))
        return ir.Shape(sizes)

    def _drop_output(self, builder: Builder, present: ir.Value) -> None:
        outputs = builder.graph.outputs
        if builder.graph is self.graph:
            outputs.remove(present)
            return
        # An If keeps its outputs, which the other branch may need. This one's are empty.
        dtype = self.facts[present].dtype or ir.DataType.FLOAT
        empty = builder.constant(np.empty((0,) * len(self.facts.shape(present))), dtype.numpy())
        stand_in = builder.copy(empty)
        stand_in.dtype = dtype
        outputs[outputs.index(present)] = stand_in

    def _drop_inputs(self, owned: set[str]) -> None:
        """Of a past that the cache stands for, the graph at most wants the shape."""
        for value in list(self.graph.inputs):
            if value.name in owned:
                for reader in value.consumers():
                    if (
                        kind(reader) == "Shape"
                        and not reader.attributes
                        and not reader.outputs[0].is_graph_output()
                    ):
                        shape = self.builder.input(SHAPE_OF + value.name, self.facts.shape(reader.outputs[0]))
                        reader.outputs[0].replace_all_uses_with(shape)
                        tidy.remove_if_dead([reader])
            if not (value.uses() or value.is_graph_output() or value.is_initializer()):
                self.graph.inputs.remove(value)
