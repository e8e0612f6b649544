"""Small ONNX graphs, written as text, and onnxruntime's answers for them."""

import numpy as np
import onnx
import onnxruntime

import edgeattn


def model(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>\n'
    parsed = onnx.parser.parse_model(header + text)
    parsed.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return parsed


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def plain(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(graph.SerializeToString(), options)


def fused(graph, **options):
    return edgeattn.InferenceSession(graph.SerializeToString(), **{"backend": "cpu", "threads": 1, **options})


def assert_agrees(graph, *feeds, **options):
    """Returns the attentions that were fused, and the reasons of those that were left."""
    ours, theirs = fused(graph, **options), plain(graph)
    for each in feeds:
        for result, expected in zip(ours.run(None, each), theirs.run(None, each), strict=True):
            np.testing.assert_allclose(result, expected, atol=2e-5, strict=True)
    return ours._manifest.attentions, [each.reason for each in ours.report.left]
