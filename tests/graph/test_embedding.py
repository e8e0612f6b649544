import numpy as np
import onnx

import exports
from edgeattn.decode.decoder import Decoder
from edgeattn.graph import fuse_decoder
from edgeattn.program.fused import Fused

TIED = "genai-llama-tied-int4"


def test_a_tied_table_is_not_reshaped_whole(tmp_path):
    fuse_decoder(exports.path(TIED), tmp_path)
    graph = onnx.load(tmp_path / "fused.onnx", load_external_data=False).graph
    reshaped = {node.input[0] for node in graph.node if node.op_type == "Reshape"}
    assert reshaped and reshaped.isdisjoint(each.name for each in graph.initializer)


def test_its_rows_give_the_logits_of_plain_onnxruntime(tmp_path):
    ids = np.arange(3, 20)
    fuse_decoder(exports.path(TIED), tmp_path)
    decoder = Decoder(Fused.read(tmp_path), backend="reference", kv="float32", threads=2)
    logits = decoder.forward([(decoder.manager.new(), ids)], all_logits=True)
    exports.assert_close(TIED, logits, exports.Loop(exports.plain(TIED), TIED).step(ids[None])[0])
