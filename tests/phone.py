"""A desktop made to lack what Android does."""

import os

LACKING = (
    "huggingface_hub",
    "llguidance",
    "ml_dtypes",
    "onnx",
    "onnx_ir",
    "onnxruntime",
    "pyopencl",
    "safetensors",
)
ON_DEVICE = """
import sys, edgeattn

model = edgeattn.load(sys.argv[1], backend=sys.argv[2])
assert model.report.whole_model and model.report.on_device == (sys.argv[2] != "cpu"), model.report
"""


def environment(folder, *, but=()):
    """Variables under which these packages cannot be imported, in a process or in its children."""
    folder.mkdir()
    for name in set(LACKING).difference(but):
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError('no {name}', name={name!r})")
    return os.environ | {"PYTHONPATH": str(folder)}
