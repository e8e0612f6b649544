"""Model files are untrusted, and their weights stay where they are."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import edgeattn
from edgeattn.decode.decoder import Decoder
from edgeattn.errors import BadInput
from edgeattn.graph import fuse_decoder, fuse_model
from edgeattn.program.fused import Fused
from graphs import model, normal, plain
from support import export

ATTEND = "t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) p = Softmax(s) a = MatMul(p, x)"
FEEDS = {"x": normal(2, 5, 64)}


def weighted(body=f"{ATTEND} y = MatMul(a, w)", **weights):
    return model(
        f"g (float[B, M, 64] x) => (float[B, M, 64] y) {{ {body} }}", w=normal(64, 64) / 8, **weights
    )


def save(graph, folder, location=None):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(graph, folder / "model.onnx", save_as_external_data=bool(location), location=location)
    return folder / "model.onnx"


def assert_runs(path):
    session = edgeattn.InferenceSession(path, strict=True)
    np.testing.assert_allclose(session.run(None, FEEDS)[0], plain(weighted()).run(None, FEEDS)[0], atol=1e-4)


def test_weights_inside_the_file_are_not_copied_into_the_fused_graph(tmp_path):
    path = save(weighted(), tmp_path / "with spaces é")
    assert len(fuse_model(path).graph) < 2000 < 64 * 64 * 4 < path.stat().st_size
    assert_runs(path)


def test_a_model_above_two_gigabytes(tmp_path):
    graph = weighted(f"{ATTEND} last = Size(x) row = Gather(table, last) b = Add(a, row) y = MatMul(b, w)")
    rows = 2**31 // 256 + 1000
    table = graph.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, 64])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    with (tmp_path / "table.bin").open("wb") as zeros:
        zeros.truncate(rows * 256)  # takes no room on disk
    (tmp_path / "model.onnx").write_bytes(graph.SerializeToString())
    assert_runs(tmp_path / "model.onnx")


def test_the_hub_caches_links_are_followed(tmp_path):
    repository = tmp_path / "models--someone--model"
    save(weighted(), repository / "blobs", "weights")
    snapshot = repository / "snapshots" / "1234" / "onnx"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "ab"), ("weights", "cd")):
        (repository / "blobs" / name).rename(repository / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_runs(snapshot / "model.onnx")


@pytest.mark.parametrize("location", ["../weights", "ABSOLUTE", "link", "inner/../../weights", "..\\weights"])
def test_weights_outside_the_models_folder_are_refused(tmp_path, location):
    graph = onnx.load(save(weighted(), tmp_path, "weights"), load_external_data=False)
    graph.graph.initializer[0].external_data[0].value = location.replace(
        "ABSOLUTE", str(tmp_path / "weights")
    )
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "weights")
    (folder / "model.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(BadInput, match="outside its folder"):
        edgeattn.InferenceSession(folder / "model.onnx")
    with pytest.raises(BadInput, match="pass its path"):
        edgeattn.InferenceSession(graph.SerializeToString())


@pytest.mark.parametrize(("damage", "message"), [("delete", "which is missing"), ("cut", "too short")])
def test_weights_that_are_missing_or_cut_short_are_named(tmp_path, damage, message):
    path = save(weighted(), tmp_path, "weights")
    (tmp_path / "weights").unlink() if damage == "delete" else (tmp_path / "weights").write_bytes(b"1234")
    with pytest.raises(BadInput, match=f"weights.*{message}"):
        edgeattn.InferenceSession(path)


@pytest.mark.parametrize(("backend", "cause"), [("cpu", "No such file"), ("reference", "which is gone")])
def test_weights_that_vanish_after_fusing_are_named(tmp_path, backend, cause):
    source = shutil.copytree(export("genai-llama-fp32"), tmp_path / "source", copy_function=shutil.copyfile)
    source.chmod(0o755)
    fuse_decoder(source / "model.onnx", tmp_path)
    (source / "model.onnx.data").unlink()
    with pytest.raises(BadInput, match=rf"model\.onnx\.data.*{cause}"):
        Decoder(Fused.read(tmp_path), backend=backend)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"Hello, this is text.\n", "not an ONNX model"),
        (b'{"architectures": ["LlamaForCausalLM"]}', "not an ONNX model"),
        (weighted().SerializeToString()[:9000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\x03\0\0\0", "GGUF"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    for given in (tmp_path / "model.onnx", content):
        with pytest.raises(BadInput, match=message):
            edgeattn.InferenceSession(given)


def test_a_path_that_is_no_file(tmp_path):
    for path, message in ((tmp_path / "absent.onnx", "No such file"), (tmp_path, "not a file")):
        with pytest.raises(BadInput, match=message):
            edgeattn.InferenceSession(path)


def nested(depth):
    body = "y0 = Identity(x)"
    for n in range(depth):
        body = f"""y{n + 1} = If<then_branch = a () => (float[B, M, 64] y{n}) {{ {body} }},
                                else_branch = b () => (float[B, M, 64] z{n}) {{ z{n} = Identity(x) }}>(yes)"""
    return weighted(f"{body} y = Identity(y{depth})", yes=np.array(True))


def doubling_functions(depth):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = [
        f"{header} F{n} (a) => (c) {{ b = local.F{n + 1}(a) c = local.F{n + 1}(b) }}" for n in range(depth)
    ]
    return model("g (float[2] x) => (float[2] y) { y = local.F0(x) }" + "\n".join(functions))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (weighted("a = Add(x, b) b = Neg(a) y = Identity(b)"), "cycle"),
        (nested(17), "more than 16 deep"),
        (doubling_functions(40), "more than 1000000 nodes"),
        (weighted("y = edgeattn.FusedAttention<index = 0>(ticket, x)", ticket=np.int64(1)), "already holds"),
        (weighted("y = edgeattn.chain.Chain(x)"), "already holds edgeattn.chain.Chain"),
        (
            weighted(f"huge = ConstantOfShape(sizes) {ATTEND} y = Add(a, huge)", sizes=np.array([10**6] * 2)),
            "limit",
        ),
        (weighted(f"{ATTEND} y = Add(a, nowhere)"), "nowhere"),
        (weighted(f"{ATTEND} y = NoSuchOp(a)"), "NoSuchOp"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_graph_that_is_broken_or_hostile_is_refused(tmp_path, graph, message):
    with pytest.raises(edgeattn.Error, match=message):
        edgeattn.InferenceSession(save(graph, tmp_path))


def test_subgraphs_may_nest_up_to_the_limit():
    session = edgeattn.InferenceSession(nested(16).SerializeToString())
    np.testing.assert_array_equal(session.run(None, FEEDS)[0], FEEDS["x"])


def test_sizes_that_grow_without_bound_are_given_up_on():
    squares = " ".join(f"more{n} = Add(n{n}, n0) n{n + 1} = Mul(more{n}, more{n})" for n in range(200))
    graph = weighted(f"n0 = Shape(x) {squares} {ATTEND} y = MatMul(a, w)")
    graph.graph.output.add(name="n200")
    assert fuse_model(graph.SerializeToString()).manifest.attentions


def test_a_damaged_model_is_refused_or_runs_and_never_crashes(tmp_path):
    script = """
import random, sys, numpy, edgeattn
data, feeds = open(sys.argv[1], "rb").read(), {"x": numpy.ones((2, 5, 64), "f")}
for seed in range(150):
    rng, damaged = random.Random(seed), bytearray(data)
    damaged[rng.randrange(len(data))] = rng.randrange(rng.choice([8, 256]))
    try:
        edgeattn.InferenceSession(bytes(damaged), threads=1).run(None, feeds)
    except edgeattn.Error:
        pass
"""
    graph = model(f"g (float[B, M, 64] x) => (float[B, M, 64] a) {{ {ATTEND} }}")
    subprocess.run([sys.executable, "-c", script, save(graph, tmp_path)], check=True, timeout=120)
