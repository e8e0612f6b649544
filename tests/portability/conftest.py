import pytest

from installing import Environment
from programs import run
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
def desktop(wheel, tmp_path_factory):
    user = Environment(tmp_path_factory.mktemp("desktop"))
    user.install(wheel)
    return user


@pytest.fixture(scope="session")
def prepared(desktop):
    desktop.run("edgeattn", "prepare", smollm2(), "-o", "smollm2")
    return desktop.folder / "smollm2"
