import os

import pytest
from hypothesis import settings

# Before NumPy loads. References multiply small matrices, and BLAS's idle threads would spin on a core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # tests import onnxruntime before edgeattn does
os.environ.setdefault("EDGEATTN_MAX_THREADS", "16")  # so that a small machine also tests many threads

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long grids")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """Tests neither read nor fill the user's cache folder."""
    os.environ["EDGEATTN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
