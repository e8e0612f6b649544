"""Fuse a model: learn its facts, tidy it, then offer each node to the form that knows its op."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from edgeattn.errors import BadInput
from edgeattn.graph import rope, sharing, splice, tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.context import context_length, vocabulary
from edgeattn.graph.facts import Fact, Facts, is_named
from edgeattn.graph.forms import FORMS
from edgeattn.graph.inference import learn
from edgeattn.graph.lowering import lower
from edgeattn.graph.nodes import MICROSOFT, WRONG_GRAPH, NoMatch, attribute, kind, label, subgraphs
from edgeattn.graph.ports import Ports
from edgeattn.graph.schemas import unknown_part
from edgeattn.graph.site import Notes, Scope, Site
from edgeattn.graph.source import SourceGraph
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import DOMAIN, Attention, Cache, Left, Manifest, Recurrence

_OLDEST_OPSET = 11


@dataclass
class _Group:
    index: int
    cache: Cache
    graph: ir.Graph
    layers: int = 0


class Rewrite:
    def __init__(self, source: SourceGraph, *, generating: bool) -> None:
        self.source = source
        self.graph = source.model.graph
        self.facts = Facts(source)
        self.ports = Ports(self.facts, one_row=generating)
        self.builder = Builder(self.facts, self.graph)
        self.attentions: list[Attention] = []
        self.left: list[Left] = []
        self.notes = Notes()
        self._generating = generating
        self._groups: dict[Hashable, _Group] = {}
        self._sources: dict[Hashable, Attention] = {}

    def analyse(self) -> None:
        self._analyse(self.builder)
        tidy.remove_dead(self.graph)

    def fuse(self) -> None:
        self._fuse(self.builder, {each: str(each.name) for each in self.graph.outputs})

    def finish(self, *, lowers: bool, states: Sequence[Recurrence] = ()) -> Fused:
        tidy.remove_dead(self.graph)
        pasts = {name for each in self.attentions for name in each.past or ()}
        splice.drop_inputs(self.builder, pasts)
        self.source.model.opset_imports[DOMAIN] = 1
        if any(node.domain == MICROSOFT for node in self.graph.all_nodes()):
            self.source.model.opset_imports.setdefault(MICROSOFT, 1)
        caches = tuple(group.cache for group in self._groups.values())
        manifest = Manifest(
            tuple(self.attentions),
            caches,
            tuple(self.left),
            *self.ports.described,
            weights_folder=str(self.source.folder),
            weights=self.source.weights,
            context_length=context_length(self.facts, self.ports),
            vocabulary=vocabulary(self.facts),
            agreements=tuple(each for each in self.ports.agreements if each.size[0] not in pasts),
            rounds_activations=any(map(_quantizes_activations, self.graph.all_nodes())),
            binary_inputs=tuple(sorted(self.notes.binary_inputs)),
        )
        graph = self.source.serialize()
        if not lowers:
            return Fused(graph, manifest)
        lowered = self._obstacle() or lower(
            self.facts, self.attentions, caches, states, generating=self._generating
        )
        if isinstance(lowered, str):
            return Fused(graph, replace(manifest, obstacle=lowered))
        return Fused(graph, replace(manifest, obstacle=None), lowered)

    def _obstacle(self) -> str | None:
        reasons = [f"the attention {each.node!r} is not fused" for each in self.left]
        reasons += [f"the sinks of {each.name!r} are an input" for each in self.attentions if each.fed_sinks]
        return next(iter(reasons), None)

    def _analyse(self, builder: Builder) -> None:
        for node in list(builder.graph):
            for inner in self._inside(node):
                for value in inner.graph.inputs:
                    if (sizes := self.facts.declared(value)) is not None:
                        self.facts.known[value] = Fact(value.dtype, self.facts.filled(value, sizes))
                self._analyse(inner)
            learn(self.facts, node)
            if self.facts.opset >= _OLDEST_OPSET:
                with suppress(*WRONG_GRAPH):
                    tidy.simplify(builder, node)
                    sharing.bring_source_keys(builder, node)

    def _inside(self, node: ir.Node) -> Iterator[Builder]:
        for graph in subgraphs(node):
            with self.ports.inside(node, graph):
                yield Builder(self.facts, graph)

    def _fuse(self, builder: Builder, output_names: dict[ir.Value, str]) -> None:
        scope = Scope(builder, output_names, self._generating, self.notes)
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
                    if part := unknown_part(node):
                        raise NoMatch(f"edgeattn does not know its {part}")
                    if site := form(scope, node):
                        self._accept(builder, site)
                except (NoMatch, BadInput) as reason:
                    self.left.append(Left(label(node), str(reason)))
                except WRONG_GRAPH:
                    self.left.append(Left(label(node), "its inputs and attributes do not fit together"))
                tidy.remove_if_dead(builder.added)

    def _accept(self, builder: Builder, site: Site) -> None:
        found, cache = site.attention, site.cache
        if self.facts.opset < _OLDEST_OPSET:
            raise NoMatch(f"fusing needs opset {_OLDEST_OPSET} or later, not {self.facts.opset}")
        if self._generating:
            if cache.kind == "fixed":
                raise NoMatch("it attends to an encoder's output")
            if found.past is None and not (found.causal and site.sizes[1] == site.sizes[2]):
                raise NoMatch("it has no past, and is not causal")
            # A graph that was traced on one token has no causal mask, but takes a prompt well with one.
            found = replace(found, causal=True)
        elif not (site.result.uses() or site.result.is_graph_output()):  # our node would go as dead
            raise NoMatch("only its present is used")
        if site.angles is not None:
            found = replace(found, rope_switches=rope.switches(self.facts, site.angles[0]))
        found.spec("float32")
        splice.splice(builder, site, len(self.attentions))
        keys = sharing.keys_of(site)
        if (source := self._sources.get(keys)) and sharing.can_share(found, source):
            self.attentions.append(
                replace(found, shared=True, past=None, cache=source.cache, layer=source.layer)
            )
            return

        # Scratch is planned anew when sizes change, so sizes that are not known to agree may share it.
        sizes = [None if cache.kind == "scratch" and not is_named(size) else size for size in site.sizes]
        layout = (found.kv_heads, found.head_dim, found.value_dim, found.dtype)
        key = (cache, builder.graph, *sizes, *layout, found.past is None)
        others = (each for each in self._groups.values() if each.graph is builder.graph)
        cache = replace(cache, store=sum(each.cache.kind != "scratch" for each in others))
        group = self._groups.setdefault(
            self._generating or key, _Group(len(self._groups), cache, builder.graph)
        )
        self.attentions.append(replace(found, cache=group.index, layer=group.layers))
        self._sources.setdefault(keys, self.attentions[-1])
        group.layers += self._generating or cache.kind != "scratch"


def _quantizes_activations(node: ir.Node) -> bool:
    exact = attribute(node, "accuracy_level", 0) <= 1  # of MatMulNBits
    return not exact or node.op_type == "QuantizeLinear" or node.op_type.startswith("DynamicQuantize")
