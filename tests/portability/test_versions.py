"""The core tests on the ends of the range that pyproject.toml allows, from one and the same wheel."""

import pytest

from installing import Environment, python_of, requirements
from support import ROOT

pytestmark = pytest.mark.slow

CORE = ("op", "plugin", "cache", "graph", "ort", "decode", "models", "text", "cli", "test_surface.py")
ELSEWHERE = "real_model or ((opencl or vulkan) and not phone)"
# These compare with plain onnxruntime, which in 1.23 is itself the odd one out.
OF_1_32 = "test_op_cases.py or test_op_edges.py"  # they pin what its attention ops do at their edges
BEYOND_1_23 = (
    OF_1_32,
    "local_window_size or mistral-fp32 or behind_a_window",  # its windows differ from later releases'
    "evicts or genai-gemma2 or qwen3-int4-webgpu",  # it lacks attributes of GroupQueryAttention
    "dynamo-llama-opset23",  # its Attention op differs from later releases'
    "test_conformance.py",  # it does not load the IR version of onnx's cases
)
BEYOND_1_29 = (OF_1_32, "local_window_gqa_rank4_mask")  # the second stays in an Attention that has no window


@pytest.mark.parametrize("versions", ["oldest", "termux", "newest"])
def test_the_core_tests_pass(versions, wheel, tmp_path):
    python = "3.10" if versions == "oldest" else "3.14"
    left_out = {"oldest": BEYOND_1_23, "termux": BEYOND_1_29, "newest": ()}[versions]
    pins = {
        "oldest": [each.replace(">=", "==") for each in requirements(wheel, python)],
        "termux": ["onnxruntime==1.29.0", "tokenizers==0.23.*"],
        "newest": [],
    }
    user = Environment(tmp_path, python_of(python))
    user.install(wheel, ROOT / "plugins" / "example", "hypothesis", "pytest", *pins[versions])
    user.variables.pop("EDGEATTN_NO_SKIPS", None)  # torch and the other peers are left out
    flags = [
        "-q",
        "--tb=line",
        "-rf",
        "-p",
        "no:cacheprovider",
        "-k",
        f"not ({' or '.join((ELSEWHERE, *left_out))})",
    ]
    assert " passed" in user.run("edgeattn", "check", "opencl", "--quick", "-k", "causal/", "--kv", "int8")
    print(user.run("pytest", *flags, *(ROOT / "tests" / name for name in CORE)).splitlines()[-1])
