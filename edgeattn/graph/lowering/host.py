"""A part of a graph that stays on the host: positions, angles, masks and shapes, or pooling."""

from collections.abc import Hashable

import onnx_ir as ir

from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import NoMatch, label, subgraphs
from edgeattn.program.manifest import DOMAIN


class HostGraph:
    """Copies what is asked of it into a graph of its own. Equal nodes become one, so layers share angles."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        opsets = {name: each for name, each in facts.source.model.opset_imports.items() if name != DOMAIN}
        self._graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name=facts.source.model.graph.name)
        self._copies: dict[ir.Value, ir.Value] = {}
        self._nodes: dict[Hashable, ir.Node] = {}
        self._names: dict[ir.Value, str] = {}

    def input(self, value: ir.Value, name: str) -> None:
        """It is given `value`, and does not compute it."""
        self._copies[value] = ir.val(name, self._facts[value].dtype)
        self._graph.inputs.append(self._copies[value])

    def substitute(self, value: ir.Value, equal: ir.Value) -> None:
        self._copies[value] = self._copy(equal)

    def output(self, value: ir.Value, name: str | None = None) -> str:
        """The name under which the host gives `value`."""
        copy = self._copy(value)
        if name is None and copy in self._names:
            return self._names[copy]
        if (dtype := self._facts[value].dtype) is None:
            raise NoMatch(f"the type of {value.name!r} is not known")
        passes_through = copy.is_graph_input() and copy.name == name
        result = copy if passes_through else self._add(ir.node("Identity", [copy])).outputs[0]
        result.name, result.dtype = name or f"edgeattn.host.{len(self._names)}", dtype
        self._graph.outputs.append(result)
        self._names[copy] = result.name
        return result.name

    def serialize(self) -> bytes:
        source = self._facts.source.model
        about = (
            "producer_name",
            "producer_version",
            "domain",
            "model_version",
            "doc_string",
            "metadata_props",
        )
        model = ir.Model(
            self._graph,
            ir_version=max(source.ir_version, 4),
            **{name: getattr(source, name) for name in about},
        )
        return ir.serde.serialize_model(model).SerializeToString()  # type: ignore[no-any-return]

    def _copy(self, value: ir.Value) -> ir.Value:
        if value not in self._copies:
            self._copies[value] = self._made(value)
        return self._copies[value]

    def _made(self, value: ir.Value) -> ir.Value:
        node, facts = value.producer(), self._facts
        if (tensor := facts.tensor(value)) is not None:
            small = facts.array(value) if facts[value].contents is not None else None
            key: Hashable = id(tensor) if small is None else (tensor.dtype, small.shape, small.tobytes())
            if key not in self._nodes:
                self._nodes[key] = self._add(ir.node("Constant", [], {"value": tensor}))
            return self._nodes[key].outputs[0]
        if node is None:
            if value.is_initializer():
                raise NoMatch(f"its weight {value.name!r} may be overridden by a feed")
            self._graph.inputs.append(copy := ir.Value(name=value.name, type=value.type))
            return copy
        if node.domain == DOMAIN:
            raise NoMatch("a mask, an angle, an index or a shape depends on an attention's result")
        if subgraphs(node):
            raise NoMatch(f"{node.op_type} {label(node)!r} has subgraphs")
        inputs = tuple(None if each is None else self._copy(each) for each in node.inputs)
        attributes = list(node.attributes.values())
        settings = tuple(ir.serde.serialize_attribute(each).SerializeToString() for each in attributes)
        key = (node.op_identifier(), inputs, settings, len(node.outputs))
        if key not in self._nodes:
            copied = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs))
            self._nodes[key] = self._add(copied)
        return self._nodes[key].outputs[node.outputs.index(value)]

    def _add(self, node: ir.Node) -> ir.Node:
        node.name = f"edgeattn/host/{len(self._graph)}"
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}:{index}"
        self._graph.append(node)
        return node
