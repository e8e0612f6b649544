import json
import subprocess
import sys
from importlib import metadata

import pytest

import edgeattn
from commands import assert_mistake, edgeattn_here, edgeattn_process


def test_help_lists_the_commands_without_loading_anything_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "edgeattn", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "devices" in result.stdout
    assert "click" in loaded
    assert not loaded & {"numpy", "onnxruntime", "onnx", "tokenizers", "jinja2", "pluggy"}


def test_version_is_the_installed_one():
    assert edgeattn_process("--version").stdout == f"edgeattn {metadata.version('edgeattn')}\n"


@pytest.mark.parametrize("arguments", [["nonsense"], ["_options"], ["devices", "--nonsense"]])
def test_a_wrong_command_line_is_one_line(arguments):
    assert_mistake(edgeattn_here(*arguments), arguments[-1], "--help")


def test_devices_names_every_backend():
    expected = {backend.name: backend.available for backend in edgeattn.backends()}
    listed = json.loads(edgeattn_here("DEVICES", "--JSON").stdout)
    assert {backend["name"]: backend["available"] for backend in listed} == expected
    first_words = {line.split()[0].partition(":")[0] for line in edgeattn_here("devices").stdout.splitlines()}
    assert first_words >= set(expected)
