"""A loaded model does not depend on its files, also where onnxruntime runs its graph or a part of it."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

import edgeattn
from edgeattn.decode import program_executor
from edgeattn.graph import fuse_model
from edgeattn.ort.graph_session import GraphSession
from edgeattn.ort.loading import own_options
from edgeattn.program.manifest import Generation
from editing import overwrite
from forking import in_child
from planted import planted
from support import export

pytestmark = pytest.mark.skipif(
    not hasattr(own_options(), "add_external_initializers_from_files_in_memory"),
    reason="this onnxruntime always maps external data",
)


def spoil(path, how):
    if how == "truncated":
        path.write_bytes(b"")
    else:
        overwrite(path, 0, bytes(path.stat().st_size))


def logits(model):
    return model.conversation().feed([5, 6, 7, 8])


@pytest.mark.parametrize("how", ["overwritten", "truncated"])
@pytest.mark.parametrize(("name", "backend"), [("optimum-gpt_neox", "cpu"), ("genai-llama-int4", "planted")])
def test_spoiling_its_files_changes_no_logit_here_or_in_a_child(tmp_path, name, backend, how):
    shutil.copyfile(export(name) / "config.json", tmp_path / "config.json")
    graph = onnx.load(export(name) / "model.onnx")
    onnx.save(graph, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    with planted(), edgeattn.load(tmp_path, backend=backend, threads=2) as model:
        assert not model.report.whole_model
        expected = logits(model)
        spoil(tmp_path / "weights", how)
        np.testing.assert_array_equal(
            in_child(lambda: logits(model)), expected
        )  # a crash ends only the child
        np.testing.assert_array_equal(logits(model), expected)


def test_a_programs_host_graph_holds_its_own_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(program_executor, "_fixed_feeds", lambda *_: None)
    copy = shutil.copytree(export("genai-llama-fp32"), tmp_path / "copy", copy_function=shutil.copyfile)
    with edgeattn.load(copy, backend="cpu") as model:
        assert model.report.whole_model
        expected = logits(model)
        spoil(copy / "model.onnx.data", "overwritten")
        np.testing.assert_array_equal(logits(model), expected)


def test_the_tables_in_the_branches_of_an_if_are_copied_too(tmp_path):
    graph = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        g (bool long, int64[N] at) => (float[N] out) {
            out = If(long) <then_branch = a () => (float[N] x) { x = Gather(first, at) },
                else_branch = b () => (float[N] y) {
                    second = Constant<value = float[1] {0}>()  y = Gather(second, at) }>
        }""")
    tables = np.arange(4000, dtype=np.float32).reshape(2, -1)
    then, otherwise = (each.g for each in graph.graph.node[0].attribute)
    then.initializer.append(onnx.numpy_helper.from_array(tables[0], "first"))
    otherwise.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(tables[1]))
    onnx.save(graph, tmp_path / "model.onnx")  # its large tensors are read from that file
    fused = fuse_model(tmp_path / "model.onnx")
    decoder = replace(fused, manifest=replace(fused.manifest, generation=Generation("out", 1, False)))
    session = GraphSession(decoder, own_options(), 1)
    assert fused.manifest.weights
    spoil(tmp_path / "model.onnx", "overwritten")
    for long, table in zip((True, False), tables, strict=True):
        assert session.run(["out"], {"long": np.array(long), "at": np.array([1500])}) == [table[1500]]
