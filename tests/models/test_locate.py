"""Models that are already on this machine."""

import json
import subprocess
import sys

import onnx
import pytest

import support
from checkpoints import write_checkpoint
from edgeattn.errors import BadInput, Unsupported
from edgeattn_models import locate, read_json

GRAPH = onnx.ModelProto(ir_version=10).SerializeToString()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def graph_with_data(*locations):
    model = onnx.ModelProto(ir_version=10)
    for location in locations:
        model.graph.initializer.add().external_data.add(key="location", value=location)
    model.metadata_props.add(key="location", value="not a file")
    return model.SerializeToString()


def test_a_checkpoint_is_found_by_its_folder_or_one_of_its_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = write_checkpoint(tmp_path / "my modèles" / "[tiny]", shards=2)
    fill(folder, {"onnx/model.onnx": GRAPH, "consolidated.safetensors": b"other names"})
    for name in (folder, "~/my modèles/[tiny]/", "my modèles/[tiny]", folder / "config.json"):
        source = locate(name, progress=False)
        assert (source.folder, source.onnx) == (folder, None)
        assert set(source.files) == {folder / "config.json", *folder.glob("model-*")}


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ({"only.ONNX": GRAPH, "._only.onnx": b"macOS"}, "only.ONNX"),
        ({"model.onnx": GRAPH, "model_q4.onnx": GRAPH}, "model.onnx"),
        ({"onnx/model.onnx": GRAPH, "onnx/model_q4.onnx": GRAPH}, "onnx/model.onnx"),
        ({"decoder_model.onnx": GRAPH, "decoder_model_merged.onnx": GRAPH}, "decoder_model_merged.onnx"),
        (
            {
                "model.onnx": GRAPH,
                "a/b.onnx": GRAPH,
                "genai_config.json": {"model": {"decoder": {"filename": "a/b.onnx"}}},
            },
            "a/b.onnx",
        ),
    ],
)
def test_a_folders_graph_is_chosen(files, chosen, tmp_path):
    source = locate(fill(tmp_path, files | {"tokenizer.json": {}}), progress=False)
    assert (source.folder, source.onnx) == (tmp_path, tmp_path / chosen)


def test_a_graph_in_onnx_has_its_data_beside_it_and_its_configs_above(tmp_path):
    long = "é" * 70 + ".data"
    files = {
        "onnx/q4.onnx": graph_with_data("a", long, "a"),
        "onnx/a": b"1",
        f"onnx/{long}": b"2",
        "config.json": {},
    }
    source = locate(fill(tmp_path, files) / "onnx/q4.onnx", progress=False)
    assert source.folder == tmp_path
    assert source.files == tuple(tmp_path / name for name in files)


def test_weights_inside_a_branch_are_found(tmp_path):
    model, branch = onnx.ModelProto(), onnx.load_from_string(graph_with_data("weights")).graph
    model.graph.node.append(onnx.helper.make_node("If", [], [], then_branch=branch, alpha=0.5, axis=-1))
    fill(tmp_path, {"model.onnx": model.SerializeToString(), "weights": b"1"})
    assert tmp_path / "weights" in locate(tmp_path, progress=False).files


@pytest.mark.parametrize("name", ["genai-llama-int4", "dynamo-llama-opset18", "optimum-llama"])
def test_an_exporters_folder_is_found_with_its_weights(name):
    folder = support.export(name)
    assert set(locate(folder, progress=False).files) >= {folder / "config.json", *folder.glob("model.onnx*")}


@pytest.mark.parametrize(
    ("files", "name", "error", "words"),
    [
        ({}, "", BadInput, "no .safetensors or .onnx"),
        ({}, "absent.onnx", BadInput, "does not exist"),
        ({}, "x" * 5000, BadInput, "does not exist"),
        ({"a.onnx": GRAPH, "b.onnx": GRAPH}, "", BadInput, "a.onnx, b.onnx"),
        ({"model.onnx": graph_with_data("weights")[:12]}, "", BadInput, "truncated"),
        ({"model.onnx": b"<!DOCTYPE html><html>"}, "", BadInput, "not an ONNX model"),
        ({"model.onnx": b""}, "", BadInput, "is empty"),
        ({"model.onnx": LFS}, "model.onnx", BadInput, "git lfs pull"),
        ({"model.safetensors": LFS, "config.json": {}}, "", BadInput, "git lfs pull"),
        ({"model.onnx": graph_with_data("weights"), "weights": LFS}, "", BadInput, "git lfs pull"),
        ({"model.onnx": graph_with_data("weights")}, "", BadInput, "weights is missing"),
        ({"model.onnx": graph_with_data("../weights")}, "", BadInput, "not a file in its folder"),
        (
            {"model.safetensors.index.json": {"weight_map": {"a": "/b"}}},
            "",
            BadInput,
            "not a file in its folder",
        ),
        ({"model.safetensors.index.json": []}, "", BadInput, "JSON object"),
        ({"model.safetensors": b"weights"}, "", BadInput, "config.json is missing"),
        ({"genai_config.json": {}}, "", BadInput, "model.onnx is missing"),
        ({"model.gguf": b"GGUF"}, "", Unsupported, "GGUF"),
        ({"model.onnx": b"GGUF"}, "model.onnx", Unsupported, "GGUF"),
        ({"pytorch_model.bin": b"PK", "config.json": {}}, "", Unsupported, "pickled"),
        ({"model.pt": b"PK"}, "model.pt", Unsupported, "pickled"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_not_a_model_gets_one_line(files, name, error, words, tmp_path):
    with pytest.raises(error, match=words) as caught:
        locate(str(fill(tmp_path, files) / name), progress=False)
    assert "\n" not in str(caught.value)


def test_a_huge_json_file_is_refused_unread(tmp_path):
    with (tmp_path / "config.json").open("wb") as stream:
        stream.truncate(2**36)
    with pytest.raises(BadInput, match=r"config\.json is larger than the limit of 64 MiB"):
        read_json(tmp_path / "config.json")


def test_a_phone_finds_a_local_model_and_is_told_what_else_needs(tmp_path):
    fill(tmp_path, {"model.onnx": graph_with_data("weights"), "weights": b"1"})
    script = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "safetensors", "huggingface_hub", "ml_dtypes"]))
import edgeattn_models as models
from edgeattn.errors import Unsupported
source = models.locate(".", progress=False)
print(source.files[1].name)
for call in (lambda: models.locate("a/b", progress=False), lambda: models.convert(".", ".", weights="int8")):
    try:
        call()
    except Unsupported as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    found, download, conversion = result.stdout.splitlines()
    assert found == "weights"
    assert "needs the huggingface_hub package" in download
    assert "`edgeattn prepare` on a desktop" in conversion
