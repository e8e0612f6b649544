import time

import pytest

import edgeattn
from edgeattn.decode.scheduler import Scheduler
from scripts import write_caller
from serving import serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_caller(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def model(folder):
    with edgeattn.load(folder, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def served(model):
    with serving({"chat": model}) as served:
        yield served


@pytest.fixture
def steps(monkeypatch):
    """How many requests each step has served. Steps are slowed, so that a client can act in mid-answer."""
    counts, step = [], Scheduler.step

    def slowed(scheduler):
        time.sleep(0.005)
        done = step(scheduler)
        counts.append(len(done))
        return done

    monkeypatch.setattr(Scheduler, "step", slowed)
    return counts
