import tempfile
from pathlib import Path

import pytest

from edgeattn_models import convert


@pytest.fixture
def converted(tmp_path):
    """Convert a checkpoint into a new folder, and give the graph's path."""

    def run(folder, weights="float32"):
        return convert(folder, Path(tempfile.mkdtemp(dir=tmp_path)), weights=weights)

    return run
