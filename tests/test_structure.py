"""What keeps the code easy to find one's way in: a name means one class, and imports form no circle."""

import graphlib
import re
from collections import defaultdict

import grimp

from support import ROOT

FOLDERS = ("benchmarks", "edgeattn", "models", "plugins", "tests")
PACKAGES = ("edgeattn", "edgeattn_cpu", "edgeattn_models", "edgeattn_opencl", "edgeattn_vulkan")


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE):
            places[name].append(str(path.relative_to(ROOT)))
    assert "KVCache" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_module_imports_itself_through_others():
    """Imports inside functions count, and so do those for type checking."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # a CycleError names the circle
    assert order.index("edgeattn.op.spec") < order.index("edgeattn.text.model")
