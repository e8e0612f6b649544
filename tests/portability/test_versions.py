"""The core tests on the ends of the range that pyproject.toml allows, from one and the same wheel."""

import pytest

from installing import Environment, python_of, requirements
from support import ROOT

pytestmark = pytest.mark.slow

CORE = [
    ROOT / "tests" / name for name in ("op", "plugin", "cache", "graph", "runtime", "models", "text", "cli")
]
VERSIONS = {
    "oldest": ("3.10", lambda wheel: [each.replace(">=", "==") for each in requirements(wheel)]),
    "termux": ("3.14", lambda wheel: ["onnxruntime==1.29.*", "tokenizers==0.23.*"]),
    "newest": ("3.14", lambda wheel: []),
}


@pytest.mark.parametrize("name", VERSIONS)
def test_the_core_tests_pass(name, wheel, tmp_path):
    python, pins = VERSIONS[name]
    user = Environment(tmp_path, python_of(python))
    user.install(wheel, ROOT / "plugins" / "example", "hypothesis", "pytest", *pins(wheel))
    user.variables.pop("EDGEATTN_NO_SKIPS", None)  # torch and the other peers are left out
    user.run("pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", *CORE)
