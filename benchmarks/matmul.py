"""The CPU's matmul kernels against onnxruntime's, on one thread, with random weights.

python benchmarks/matmul.py [--shape 576 1536] [--rows 1 8 128]

Each call takes the next of many matrices, so that weights come from memory, as a model's do. Times are the
thread's own, and include preparing the activations. EDGEATTN_CPU_ISA picks our set, but not onnxruntime's.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from timing import print_header, print_row, print_setting

from edgeattn.program.weights import Blocks, Constants, Files, Matrix
from edgeattn_cpu import library, packing

# Bits, and whether activations are quantized to int8.
FORMATS = {
    "4 bits, int8": (4, True),
    "8 bits, int8": (8, True),
    "4 bits, float": (4, False),
    "8 bits, float": (8, False),
    "float16": (16, False),
    "float32": (32, False),
}
BLOCK, TOTAL_BYTES, ROUNDS = 32, 96 << 20, 5
random = np.random.default_rng(0)


def weights(bits, inputs, outputs):
    """Floats (outputs, inputs) alone, or codes and their scales."""
    if bits > 8:
        return [random.standard_normal((outputs, inputs)).astype(f"f{bits // 8}")]
    scales = random.random((outputs, inputs // BLOCK)).astype("f2").astype("f4")
    return [random.integers(256, size=(outputs, inputs * bits // 8), dtype=np.uint8), scales]


def ours(arrays, bits, int8, inputs, copies):
    """A function of the activations that multiplies by every copy, and the seconds that packing one took."""
    isa, kernels, constants, outputs = library.chosen_isa(), packing.kernels(), Constants(), len(arrays[0])
    values, *scales = map(constants.add, arrays)
    blocks = Blocks(bits, BLOCK, scales[0], 1 << bits - 1) if scales else None
    matrix, files = Matrix(values, inputs, 0, outputs, blocks=blocks), Files(Path(), constants.data)

    matrices = [packing.describe(isa, matrix, files, int8_activations=int8) for _ in range(copies)]
    memory = packing.aligned_bytes(copies * matrices[0].nbytes).reshape(copies, -1)
    memory[:] = 0  # so that packing is timed without its page faults
    start = time.thread_time()
    for packed, into in zip(matrices, memory, strict=True):
        packing.pack(isa, matrix, files, packed, into)
    seconds = (time.thread_time() - start) / copies

    def run(x, _kept=memory):
        rows, width = len(x), outputs + -outputs % packing.PANEL
        prepared, out = map(packing.aligned_bytes, (matrices[0].prepared_bytes(rows), 4 * rows * width))
        x_at, prepared_at, out_at = x.ctypes.data, prepared.ctypes.data, out.ctypes.data
        for packed in matrices:
            kernels.cpu_prepare(isa, packed, x_at, rows, prepared_at)
            kernels.cpu_multiply(isa, packed, prepared_at, 0, rows, 0, outputs, out_at, width)

    return run, seconds


def theirs(arrays, bits, int8, inputs, copies):
    """On the CPU it has no kernel for float16 weights, and widens them when it loads a model."""
    outputs, nodes, tensors = len(arrays[0]), [], []
    for copy in range(copies):
        own = [np.roll(each, copy) for each in arrays]  # or it would keep equal tensors once
        names = [f"weights{copy}.{index}" for index in range(len(own))]
        if bits > 8:
            own, node = [own[0].T.astype("f4")], helper.make_node("MatMul", ["x", *names], [f"y{copy}"])
        else:
            own = [own[0].reshape(outputs, inputs // BLOCK, -1), own[1].ravel()]
            sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": BLOCK, "accuracy_level": 4 * int8}
            node = helper.make_node(
                "MatMulNBits", ["x", *names], [f"y{copy}"], domain="com.microsoft", **sizes
            )
        nodes.append(node)
        tensors += map(numpy_helper.from_array, own, names)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("x", "y0"))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "matmuls", [x], [y], tensors)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    )  # keeps unused nodes
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})


def best_seconds(contenders, x):
    """They take turns."""
    times = np.empty((ROUNDS, len(contenders)))
    for turn in np.ndindex(times.shape):
        start = time.thread_time()
        contenders[turn[1]](x)
        times[turn] = time.thread_time() - start
    return times.min(axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, default=[576, 1536], metavar=("INPUTS", "OUTPUTS"))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 128])
    arguments = parser.parse_args()
    inputs, outputs = arguments.shape

    print_setting("onnxruntime")
    print(f"{library.chosen_isa().name.decode()}: microseconds a matrix, edgeattn / onnxruntime")
    print_header(["Weights, activations", *(f"Rows: {rows}" for rows in arguments.rows), "Packing"])
    for name, (bits, int8) in FORMATS.items():
        arrays = weights(bits, inputs, outputs)
        copies = max(2, TOTAL_BYTES // arrays[0].nbytes)
        run, packing_seconds = ours(arrays, bits, int8, inputs, copies)
        contenders, cells = [run, theirs(arrays, bits, int8, inputs, copies)], []
        for rows in arguments.rows:
            seconds = best_seconds(contenders, random.standard_normal((rows, inputs), np.float32))
            cells.append(" / ".join(f"{1e6 * each / copies:,.0f}" for each in seconds))
        print_row([name, *cells, f"{1e6 * packing_seconds:,.0f}"])


if __name__ == "__main__":
    main()
