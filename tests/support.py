"""What tests share: things that a machine may lack."""

import os
from pathlib import Path

import pytest

import edgeattn
import edgeattn_models
from edgeattn.plugin.registry import registry

ROOT = Path(__file__).resolve().parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "What is the capital of France?"


def missing(reason):
    """Skip for want of a driver, a tool or a file. CI installs them all, so there it is a failure."""
    if os.environ.get("EDGEATTN_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(reason)


def need_backend(name):
    if not (backend := registry().probe(name.partition(":")[0])).available:
        missing(f"{name}: {backend.reason}")
    return name


def smollm2():
    """Its folder in the hub's cache."""
    try:
        return edgeattn_models.locate(SMOLLM2, progress=False).folder
    except edgeattn.Error as error:
        missing(str(error))


def export(name):
    """A folder of the sample exports, which lie beside the checkout."""
    folder = ROOT.parent / "shared" / "exports" / name
    if not folder.is_dir():
        missing("the sample exports are not in ../shared/exports")
    return folder
