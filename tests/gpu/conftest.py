import pytest

import gpus


@pytest.fixture(params=gpus.APIS)
def backend(request):
    return gpus.need(request.param)


@pytest.fixture
def new_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
