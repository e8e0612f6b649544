import pytest

from emulation import Workshop


@pytest.fixture(scope="session")
def workshop(tmp_path_factory, worker_id):
    """The workers of one run share its builds."""
    own = tmp_path_factory.getbasetemp()
    (folder := (own if worker_id == "master" else own.parent) / "builds").mkdir(exist_ok=True)
    return Workshop(folder)
