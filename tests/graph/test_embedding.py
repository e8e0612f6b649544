import onnx

import exports
from edgeattn.graph import fuse_decoder


def test_a_tied_table_is_not_reshaped_whole(tmp_path):
    fuse_decoder(exports.path("genai-llama-tied-int4"), tmp_path)
    graph = onnx.load(tmp_path / "fused.onnx", load_external_data=False).graph
    reshaped = {node.input[0] for node in graph.node if node.op_type == "Reshape"}
    assert reshaped and reshaped.isdisjoint(each.name for each in graph.initializer)
