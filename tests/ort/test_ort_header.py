"""What ort.h declares of onnxruntime's C interface, held against onnxruntime's own header."""

import os
import re
import subprocess

from support import ROOT, missing

OURS = ROOT / "edgeattn" / "ort" / "ort.h"
CONSTANTS = {
    "ORT_TYPE_FLOAT": "ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT",
    "ORT_TYPE_INT64": "ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64",
    "ORT_TYPE_BOOL": "ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL",
    "ORT_CODE_FAIL": "ORT_FAIL",
    "ORT_PORT_REQUIRED": "INPUT_OUTPUT_REQUIRED",
    "ORT_PORT_OPTIONAL": "INPUT_OUTPUT_OPTIONAL",
    "ORT_MEMORY_DEFAULT": "OrtMemTypeDefault",
}


def test_slots_fields_and_constants_are_onnxruntimes():
    header = os.environ.get("EDGEATTN_ORT_HEADER")
    if not header:
        missing("EDGEATTN_ORT_HEADER does not name onnxruntime_c_api.h, from conda-forge's onnxruntime-cpp")
    op = OURS.read_text().split("uint32_t version;")[1]
    fields = [a or b for a, b in re.findall(r"\(\*(\w+)\)\(|ort_function (\w+);", op)]
    assert len(fields) == 18
    facts = [
        *(f"offsetof(ort_op, {name}) == offsetof(OrtCustomOp, {name})" for name in fields),
        *(f"(int){ours} == (int){theirs}" for ours, theirs in CONSTANTS.items()),
        "offsetof(ort_base, GetApi) == offsetof(OrtApiBase, GetApi)",
        "ORT_TABLE_VERSION <= ORT_API_VERSION",
    ]
    lines = [
        f'#include "{header}"',
        f'#include "{OURS}"',
        "#define CHECK(slot, f, ...) _Static_assert(offsetof(OrtApi, f) == slot * sizeof(void *), #f);",
        "ORT_FUNCTIONS(CHECK)",
        *(f'_Static_assert({fact}, "{fact}");' for fact in facts),
    ]
    compiler = [os.environ.get("CC", "cc"), "-fsyntax-only", "-x", "c", "-"]
    result = subprocess.run(compiler, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
