"""Quantize a float ONNX decoder as the converter does a checkpoint. The rest of its graph stays as it is."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, TensorProto

from edgeattn.errors import BadInput
from edgeattn.graph import source
from edgeattn_models.balance import Balance
from edgeattn_models.loading.export_weights import ExportedWeight, matmul_weight, token_tables, weights_in
from edgeattn_models.matrices import GraphMatrix, QuantizedMatrix
from edgeattn_models.tensor import Tensor
from edgeattn_models.writer import ExternalTensor, GraphWriter

_QUANTIZED_OPS = {"DequantizeLinear", "DynamicQuantizeMatMul", "MatMulBnb4", "MatMulInteger", "MatMulNBits"}
# The inputs of each op that may be a gain on every channel of its first output.
_GAINS = {
    "Mul": (0, 1),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipSimplifiedLayerNormalization": (2,),
}


def quantize_export(
    graph: Path, target: Path, weights: str, progress: Callable[[int, int], None] | None
) -> None:
    """Write `model.onnx` and `model.onnx.data` into an empty folder. `weights` is int8 or int4."""
    with source.refusing(graph):
        loaded = source.load(graph)
        model = onnx.ModelProto.FromString(loaded.serialize())
        ops = {node.op_type for each in _graphs(model.graph) for node in each.node}
        quantizer = _Quantizer(GraphWriter(model), loaded.folder, int(weights.removeprefix("int")))
        if not ops & _QUANTIZED_OPS:
            quantizer.rewrite(model.graph, {})
        if not quantizer.matrices:
            why = "is already quantized" if ops & _QUANTIZED_OPS else "has no float matrices to quantize"
            raise BadInput(
                f"weights is {weights}, but {graph} {why}: leave it out, or name a float model",
                about="weights",
            )
        _remove_unused(model.graph)
        for tensor in _tensors(model.graph):
            if tensor.data_location:
                quantizer.writer.copy(tensor, loaded.folder)
        quantizer.writer.save(target / "model.onnx", progress)


class _Quantizer:
    def __init__(self, writer: GraphWriter, folder: Path, bits: int) -> None:
        self.writer, self._folder, self._bits = writer, folder, bits
        self.matrices: dict[tuple[str, tuple[int, ...], int, str], GraphMatrix] = {}
        self._digests: dict[tuple[int, bool], tuple[ExportedWeight, str]] = {}

    def rewrite(self, graph: GraphProto, outer: Mapping[str, ExportedWeight]) -> None:
        weights = weights_in(graph, outer)
        for inner in _subgraphs(graph):
            self.rewrite(inner, weights)
        tables = token_tables(graph, weights)
        matmuls = {node.output[0]: x for node in graph.node if (x := matmul_weight(node, weights))}
        tensors = {name: weight.tensor(self._folder) for name, weight in (matmuls | tables).items()}
        head = next(reversed(matmuls), "")
        # The branches of a merged decoder share their matrices, which balancing would set apart.
        balanced = set() if outer else self._balance(graph, weights, matmuls.keys() - {head}, tensors)

        def replace_node(node: NodeProto) -> bool:
            if (weight := matmuls.get(name := node.output[0]) or tables.get(name)) is None:
                return False
            outputs, inputs = weight.shape
            is_vocabulary = name == head or (name in tables and head and weight.shape == matmuls[head].shape)
            is_gate = outputs <= min(64, inputs // 16)  # such as a delta net's, whose errors compound
            bits = 8 if is_vocabulary or is_gate else self._bits
            key = name if name in balanced else self._digest(weight), weight.shape, bits, weight.dtype
            if key not in self.matrices:
                stored = f"quantized.{len(self.matrices)}"
                self.matrices[key] = QuantizedMatrix(self.writer, stored, tensors[name], bits, weight.dtype)
            if name in tables:
                self.matrices[key].gather(node.input[1], name)
            elif any(bias := node.input[2:]):
                product = self.matrices[key].multiply(node.input[0], f"{name}/product")
                self.writer.node("Add", [product, *bias], name)
            else:
                self.matrices[key].multiply(node.input[0], name)
            return True

        self.writer.replace_nodes(graph, replace_node)

    def _balance(
        self,
        graph: GraphProto,
        weights: Mapping[str, ExportedWeight],
        matmuls: set[str],
        tensors: dict[str, Tensor],
    ) -> set[str]:
        """Balance the matmuls that alone read a norm or a gated product, and tell which have changed."""
        readers: dict[str, list[str]] = defaultdict(list)
        for node in (node for each in _graphs(graph) for node in each.node if node.op_type != "Shape"):
            for name in node.input:
                readers[name].append(node.output[0])
        for output in (output for each in _graphs(graph) for output in each.output):
            readers[output.name].append("")
        biased = {node.output[0] for node in graph.node if node.op_type == "Gemm"}

        changed = set()
        for node in graph.node:
            if not (found := readers[node.output[0]]) or not matmuls.issuperset(found):
                continue
            size, balance = tensors[found[0]].shape[1], Balance(enabled=True)
            for at in _GAINS.get(node.op_type, ()):
                name = node.input[at]
                if (gain := weights.get(name)) and gain.shape == (size,):
                    stored = ExternalTensor(f"{node.output[0]}/gain", gain.dtype, gain.shape)
                    node.input[at] = self.writer.store(
                        stored, balance.producer(gain.tensor(self._folder)).rows()
                    )
                elif name in matmuls - biased and len(readers[name]) == 1 and tensors[name].shape[0] == size:
                    if any(each.dtype == "float16" for each in weights.values()):
                        continue  # a larger product might not fit
                    tensors[name] = balance.producer(tensors[name])
                    changed.add(name)
                else:
                    continue
                tensors |= {each: balance.reader(tensors[each]) for each in found}
                changed |= {*found}
                break
        return changed

    def _digest(self, weight: ExportedWeight) -> str:
        """Some exporters store tied embeddings twice, once transposed."""
        key = id(weight.stored), weight.transposed
        if key not in self._digests:
            digest = hashlib.sha256()
            for rows in weight.tensor(self._folder).rows():
                digest.update(rows.tobytes())
            self._digests[key] = (
                weight,
                digest.hexdigest(),
            )  # held, so that its id stays its own
        return self._digests[key][1]


def _remove_unused(main: GraphProto) -> None:
    """The float matrices, and the nodes that led from them to their uses."""
    graphs = [*_graphs(main)]
    used = {output.name for graph in graphs for output in graph.output}
    for graph in reversed(graphs):
        for at in reversed(range(len(graph.node))):
            node = graph.node[at]
            if node.op_type in ("Cast", "Constant", "Identity", "Transpose") and node.output[0] not in used:
                del graph.node[at]
            else:
                used.update(node.input)
    for graph in graphs:
        unused = {each.name for each in graph.initializer} - used
        for values in (graph.initializer, graph.input, graph.value_info):
            for at in reversed(range(len(values))):
                if values[at].name in unused:
                    del values[at]


def _subgraphs(graph: GraphProto) -> list[GraphProto]:
    return [each.g for node in graph.node for each in node.attribute if each.HasField("g")]


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """It, and then all those within it."""
    yield graph
    for inner in _subgraphs(graph):
        yield from _graphs(inner)


def _tensors(main: GraphProto) -> Iterator[TensorProto]:
    for graph in _graphs(main):
        yield from graph.initializer
        yield from (each.t for node in graph.node for each in node.attribute if each.HasField("t"))
