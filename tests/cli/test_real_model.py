"""SmolLM2 from the hub, through the whole product."""

import importlib.util
import subprocess
import sys

import pytest

from commands import edgeattn_process
from support import QUESTION, SMOLLM2, missing, need_backend, smollm2


@pytest.fixture(scope="module", autouse=True)
def checkpoint():
    return smollm2()


@pytest.mark.parametrize("backend", [None, pytest.param("opencl", marks=pytest.mark.slow), "example"])
def test_it_answers_paris(backend):
    flags = ["--backend", need_backend(backend), "--max-tokens", 12] if backend else []
    result = edgeattn_process("run", SMOLLM2, QUESTION, *flags)
    assert (result.returncode, "Paris" in result.stdout) == (0, True), result
    assert result.stderr.splitlines()[-1].startswith(f"backend {backend or ''}")


@pytest.mark.slow
def test_a_folder_from_onnxruntime_genai_s_builder_answers_paris(checkpoint, tmp_path):
    if not all(map(importlib.util.find_spec, ("onnxruntime_genai", "torch", "transformers"))):
        missing("onnxruntime-genai's builder is not installed: it is in the `compare` extra")
    flags = ["-i", checkpoint, "-o", tmp_path / "built", "-c", tmp_path / "cache", "-p", "int4", "-e", "cpu"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run([*builder, *flags, "--extra_options", "hf_token=false"], check=True, timeout=300)
    result = edgeattn_process("run", tmp_path / "built", QUESTION)
    assert (result.returncode, "Paris" in result.stdout) == (0, True), result
