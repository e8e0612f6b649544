"""The real hub client against a small hub on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import huggingface_hub.file_download
import onnx
import pytest

from checkpoints import write_checkpoint
from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn_models import locate
from edgeattn_models.address import Address, parse_address

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if not path.startswith(("/api/models/", "/acme/", "/gated/")):  # the client has errands of its own
            self.answer(404, {})
            return
        self.server.requests.append(path)
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/")
        revision = rest[1] if rest else "main"
        commit, folder = COMMITS.get(revision, revision), self.server.root / owner / model
        if not folder.is_dir():
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif commit not in COMMITS.values():
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            files = [
                {"rfilename": f.relative_to(folder).as_posix()} for f in folder.rglob("*") if f.is_file()
            ]
            self.answer(
                200, {}, json.dumps({"id": f"{owner}/{model}", "sha": commit, "siblings": files}).encode()
            )
        elif owner == "gated":
            self.answer(403, {"X-Error-Code": "GatedRepo"})
        else:
            body = folder.joinpath(*rest[2:]).read_bytes()
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.requests = tmp_path / "hub", []
    folder = write_checkpoint(server.root / "acme/tiny", shards=2)
    graph = onnx.ModelProto(ir_version=10)
    graph.graph.initializer.add().external_data.add(key="location", value="q4.weights")
    (folder / "onnx").mkdir()
    (folder / "onnx/q4.onnx").write_bytes(graph.SerializeToString())
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "pytorch_model.bin",
        "onnx/q4.weights",
        "onnx/model.onnx",
    ):
        (folder / name).write_bytes(b"\x08\x0a" if name.endswith(".onnx") else b"{}")

    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.file_download, name, value, raising=False)  # its copy, before 1.0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def downloaded(source):
    return {path.relative_to(source.folder).as_posix() for path in source.folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "address"),
    [
        (" a/b-1.5B ", Address("a/b-1.5B", None, "")),
        ("a/b@refs/pr/1", Address("a/b", "refs/pr/1", "")),
        ("a/b/onnx/q4.onnx@v2", Address("a/b", "v2", "onnx/q4.onnx")),
        ("Https://HuggingFace.co/A/b", Address("A/b", None, "")),
        ("hf.co/a/b/", Address("a/b", None, "")),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F1", Address("a/b", "refs/pr/1", "")),
        ("https://huggingface.co/a/b/resolve/v2/x%20y.onnx?download=true", Address("a/b", "v2", "x y.onnx")),
        *((path, None) for path in ("model", "./a/b", "/a/b", "~/b", "a/b.onnx", "my models/b", "a/b/../c")),
    ],
)
def test_names_are_read_as_people_type_them(name, address):
    assert parse_address(name) == address


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        (
            "acme/tiny",
            {"model.safetensors.index.json", *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2))},
        ),
        ("acme/tiny/onnx/q4.onnx@v2", {"onnx/q4.onnx", "onnx/q4.weights"}),
        ("acme/tiny/onnx", {"onnx/model.onnx"}),
    ],
)
def test_only_what_is_needed_is_downloaded_and_only_once(name, weights, hub, capfd):
    source = locate(name, progress=False)
    assert downloaded(source) == weights | {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert source.folder.name == COMMITS["v2" if "@" in name else "main"]
    hub.requests.clear()
    assert locate(name, progress=False) == source
    assert not hub.requests
    assert capfd.readouterr() == ("", "")


def test_a_cached_onnx_file_does_not_change_what_the_repositorys_name_means(hub):
    locate("acme/tiny/onnx/q4.onnx", progress=False)
    assert locate("acme/tiny", progress=False).onnx is None


def test_an_interrupted_download_is_completed(hub):
    source = locate("acme/tiny", progress=False)
    source.files[1].resolve().unlink()
    source.files[1].unlink()
    assert locate("acme/tiny", progress=False).files[1].is_file()


def test_what_another_program_downloaded_is_completed_if_need_be(hub, tmp_path):
    folder = hub.root / "acme/tiny"
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    for path in folder.glob("*.*"):
        if path.suffix != ".jinja":
            huggingface_hub.hf_hub_download("acme/tiny", path.name)
    assert "chat_template.jinja" in downloaded(locate("acme/tiny", progress=False))
    shutil.rmtree(tmp_path / "assets")
    hub.requests.clear()
    locate("acme/tiny", progress=False)
    assert not hub.requests


def test_without_a_network_the_cache_serves_and_the_rest_is_one_line(hub, tmp_path):
    source = locate("acme/tiny", progress=False)
    shutil.rmtree(tmp_path / "assets")
    stop(hub)
    assert locate("acme/tiny", progress=False) == source
    with pytest.raises(Error, match=r"^cannot reach the hub for acme/other .*local folder$"):
        locate("acme/other", progress=False)


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("acme/absent", BadInput, "not a path here, nor a model"),
        ("acme/tiny@v9", BadInput, "no revision 'v9'"),
        ("acme/tiny/onnx/q5.onnx", BadInput, "onnx/model.onnx, onnx/q4.onnx"),
        ("acme/tiny/model.gguf", Unsupported, "GGUF"),
        ("gated/tiny", BadInput, "gated.*hf auth login"),
        ("acme/mamba", Unsupported, "'mamba'"),
        ("acme/pickled", Unsupported, "pickled"),
    ],
)
def test_a_refusal_is_one_line_and_costs_no_weights(name, error, words, hub):
    write_checkpoint(hub.root / "gated/tiny")
    (write_checkpoint(hub.root / "acme/mamba") / "config.json").write_text('{"model_type": "mamba"}')
    pickled = write_checkpoint(hub.root / "acme/pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    with pytest.raises(error, match=words) as caught:
        locate(name, progress=False)
    assert "\n" not in str(caught.value)
    assert not [path for path in hub.requests if path.endswith((".safetensors", ".bin"))]


def test_progress_goes_to_stderr(hub, capfd, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # the client's switch for drawing bars without a terminal
    locate("acme/tiny", progress=True)
    out, err = capfd.readouterr()
    assert not out
    assert "00002.safetensors" in err
