import pytest

from commands import edgeattn_here
from emulation import run
from installing import Environment
from support import ROOT, smollm2


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """The sdist, and the wheel that GCC builds from it."""
    builder = Environment(tmp_path_factory.mktemp("builder"))
    builder.install("build")
    command = [builder.python, "-m", "build", "--outdir", builder.folder / "dist", ROOT]
    run(command, env=builder.variables | {"CC": "gcc"})
    return builder.folder / "dist"


@pytest.fixture(scope="session")
def wheel(dist):
    return next(dist.glob("*.whl"))


@pytest.fixture(scope="session")
def sdist(dist):
    return next(dist.glob("*.tar.gz"))


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desktop") / "smollm2"
    result = edgeattn_here("prepare", smollm2(), "-o", folder)
    assert result.returncode == 0, result.stderr
    return folder
