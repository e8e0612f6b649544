"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import edgeattn_models
import gpus
from chatmodels import write_chat_model
from commands import edgeattn_here, edgeattn_serving
from edgeattn.plugin.registry import registry
from embedders import write_embedder
from support import MINILM, ROOT, SMOLLM2, smollm2

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|c|sh)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_line(line, size):
    """Lines of other programs install things, reach a phone, or start other tests and benchmarks."""
    if line.startswith("cc "):
        subprocess.run(line, shell=True, check=True)
    elif line.startswith("edgeattn "):
        arguments = shlex.split(line, comments=True)[1:]
        if size == "tiny":  # these take minutes and have tests of their own, so only their flags are read
            arguments += {"check": ["--list"], "bench": ["--help"]}.get(arguments[0], [])
        result = edgeattn_here(*arguments, stdin=b"Hello\n")
        assert result.returncode == 0, result


@pytest.mark.parametrize("size", ["tiny", pytest.param("real", marks=pytest.mark.slow)])
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, size, tmp_path, monkeypatch):
    """A path wins over a hub name, so a tiny model stands in with no word changed. Its answers are short."""
    code = "".join(text for _, text in blocks(page))
    for api in filter(code.__contains__, gpus.APIS):
        gpus.need(api)
    tiny = {"head_dim": 64, "eos_token_id": list(range(0, 256, 3))}
    model = write_chat_model(tmp_path / SMOLLM2, **tiny) if size == "tiny" else smollm2()
    (tmp_path / "MODEL").symlink_to(model)
    if size == "tiny" and MINILM in code:
        write_embedder(tmp_path / MINILM)
    if "model.onnx" in code:
        edgeattn_models.convert(model, tmp_path, weights="int8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr(registry(), "backends", dict(registry().backends))

    names, port = {"__name__": "example"}, 8000
    with ExitStack() as servers:
        for language, text in blocks(page):
            if language == "python":
                exec(compile(text.replace(":8000/", f":{port}/"), page.name, "exec"), names)
            elif language == "c":
                Path(text.split()[1]).write_text(text)  # its first line names it
            else:
                for line in text.replace("\\\n", "").splitlines():
                    if line.startswith("edgeattn serve "):
                        _, port = servers.enter_context(
                            edgeattn_serving(*shlex.split(line, comments=True)[2:])
                        )
                    else:
                        run_line(line, size)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
