"""A vision transformer's first layer, which is a matmul over patches that the host cuts:

Conv(stride = kernel) -> Reshape(batch, channels, patches) -> Transpose(0, 2, 1)
"""

import onnx_ir as ir

from edgeattn.graph.lowering.walk import Walk
from edgeattn.graph.nodes import RESHAPES, NoMatch, attribute, made_by, optional, required
from edgeattn.program.ops import Input, MatMul


def embedding(walk: Walk, transpose: ir.Node) -> str | None:
    facts, builder = walk.facts, walk.builder
    flat = made_by(transpose.inputs[0], *RESHAPES)
    conv = flat and made_by(flat.inputs[0], "Conv")
    if conv is None or tuple(attribute(transpose, "perm", ())) != (0, 2, 1):
        return None
    outputs, channels, *kernel = facts.shape(conv.inputs[1], 4)
    plain = not any(attribute(conv, "pads", ()))
    plain &= attribute(conv, "auto_pad", "VALID") in ("NOTSET", "VALID")
    plain &= {*attribute(conv, "dilations", [1]), attribute(conv, "group", 1)} == {1}
    shape = facts.shape(conv.outputs[0])
    if not plain or list(attribute(conv, "strides", (1, 1))) != kernel or walk.on_device(conv.inputs[0]):
        raise NoMatch("its Conv does not cut an input into patches that lie side by side")
    if facts.shape(transpose.inputs[0])[:2] != (shape[0], outputs):
        raise NoMatch("it mixes a Conv's channels with its pixels")

    image = conv.inputs[0]
    size, axes = builder.constant(kernel), builder.constant([2, 3])
    counts = builder.op("Div", builder.op("Gather", builder.op("Shape", image), axes), size)
    cropped = builder.op("Slice", image, builder.constant([0, 0]), builder.op("Mul", counts, size), axes)
    sizes = builder.op("Concat", builder.constant([0, channels]), counts, size, axis=0)
    grid = builder.op("Reshape", cropped, builder.op("Gather", sizes, builder.constant([0, 1, 2, 4, 3, 5])))
    walk.measure_by(conv.outputs[0], grid, {2: 2, 3: 4})

    matrix = walk.tensors.floats(required(conv, 1), axis=1)
    x = walk.emit(Input(walk.host.output(builder.transpose(grid, (0, 2, 4, 1, 3, 5))), matrix.inputs))
    return walk.emit(MatMul(x, (matrix,), bias=walk.vector(optional(conv, 2), matrix.outputs)))
