import pytest

from edgeattn_cpu import library


@pytest.fixture(params=library.instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CPU_ISA", request.param)
