import json
from contextlib import suppress

import pytest

import support
from chatmodels import write_chat_model
from commands import assert_mistake, edgeattn_here
from edgeattn import OutOfMemory, testing
from edgeattn.op import KV_TYPES
from edgeattn.plugin import HostAllocator
from edgeattn.plugin.simple import HostPool
from planted import miscompiling, planted

MUST_ALLOCATE = {
    "open",
    "decode into a new page",
    "prefill beside a decode",
    "copy on write",
    "step after truncate",
    "keep",
    "load",
    "prefill past the window",
    "step after trim",
}
PROGRAM_MUST_ALLOCATE = {"compile a program", "program's prefill", "program's batch"}
PROGRAM_MUST_ALLOCATE |= {"first states", "states in a batch"}
AGEING_MUST_ALLOCATE = {"decode that ages a page", "batch that ages several", "load aged pages"}


def survived(*arguments):
    result = edgeattn_here("stress", *arguments, "--json")
    report = json.loads(result.stdout)
    assert [fault for fault in report["faults"] if fault["problem"]] == []
    assert (result.returncode, report["survived"], report["leaked"]) == (0, report["injected"], 0)
    return {fault["operation"] for fault in report["faults"]}


@pytest.mark.parametrize(("backend", "kv"), [("cpu", "int8"), ("cpu", "float16"), ("example", "float32")])
def test_every_fault_is_survived(backend, kv):
    operations = survived("--backend", support.need_backend(backend), "--kv", kv)
    assert operations >= MUST_ALLOCATE | (PROGRAM_MUST_ALLOCATE if backend == "cpu" else set())


def test_every_fault_is_survived_while_pages_age(monkeypatch):
    for name in ("OPERATIONS", "PROGRAM_OPERATIONS", "RECURRENT_OPERATIONS"):  # too short for any to age
        monkeypatch.setattr(testing.sweep, name, getattr(testing.life, name)[:2])
    assert survived("--backend", "cpu", "--kv", "int4") >= AGEING_MUST_ALLOCATE


@pytest.mark.slow
@pytest.mark.parametrize("kv", KV_TYPES)
@pytest.mark.parametrize("backend", ["opencl", "vulkan"])
def test_every_fault_is_survived_on_a_gpu(backend, kv):
    operations = survived("--backend", support.need_backend(backend), "--kv", kv)
    assert operations >= {"open", "copy on write", *PROGRAM_MUST_ALLOCATE}
    assert (operations >= AGEING_MUST_ALLOCATE) == (kv == "int4")


def test_every_fault_is_survived_under_a_model(tmp_path):
    model = write_chat_model(tmp_path / "model")
    assert survived("--backend", "cpu", "--model", model) >= MUST_ALLOCATE - {"open"} | {"prefill"}


class Careless(HostPool):
    """Does `slip` when growing fails."""

    def resize(self, pages):
        try:
            super().resize(pages)
        except OutOfMemory:
            self.slip()
            raise


class LosesTokens(Careless):
    def slip(self):
        for chunk in self._chunks:
            chunk.data[100:140] = 1


class RaisesItsOwnError(Careless):
    def slip(self):
        raise RuntimeError("out of resources")


class WrongOnRetry(Careless):
    factor = 1

    def slip(self):
        self.factor = 1.0001

    def attend(self, *arguments):
        return super().attend(*arguments) * self.factor


class Staged(HostPool):
    def __init__(self, backend, layout, allocator):
        super().__init__(backend, layout, allocator)
        self.allocator = allocator

    def copy(self, source, target):
        staging = self.allocator.allocate(200, "device")
        super().copy(source, target)
        self.allocator.free(staging)


class LeaksWhenItsSecondBufferFails(Staged):
    def copy(self, source, target):
        first = self.allocator.allocate(100, "device")
        super().copy(source, target)
        self.allocator.free(first)


class SwallowsTheError(Staged):
    def copy(self, source, target):
        with suppress(OutOfMemory):
            super().copy(source, target)


@pytest.mark.parametrize(
    ("pool", "words"),
    [
        (LosesTokens, "is not what it was before the fault"),
        (RaisesItsOwnError, "RuntimeError: out of resources"),
        (WrongOnRetry, "gave another result"),
        (LeaksWhenItsSecondBufferFails, "100 bytes leaked"),
        (SwallowsTheError, "gave another result"),
    ],
)
def test_a_planted_fault_is_found(pool, words):
    with planted(pool):
        assert any(words in (fault.problem or "") for fault in testing.stress("planted"))


class LeaksAfterItsArenaFails:
    def __init__(self, executable):
        self.executable, self.close_rightly = executable, executable.close

    def run(self, *step):
        try:
            return self.executable.run(*step)
        except OutOfMemory:
            self.close_rightly = lambda: None
            raise

    def close(self):
        self.close_rightly()


def test_a_leak_after_a_fault_inside_a_program_s_step_is_found(monkeypatch):
    monkeypatch.setattr("edgeattn.testing.sweep.OPERATIONS", testing.life.OPERATIONS[:2])
    with miscompiling(wrap=LeaksAfterItsArenaFails):
        leaking = {fault.operation for fault in testing.stress("cpu") if fault.problem and fault.leaked}
    assert leaking >= {"program's prefill", "program's batch"}


def test_the_command_counts_what_leaked_and_exits_1(monkeypatch):
    monkeypatch.setattr("edgeattn.testing.sweep.OPERATIONS", testing.life.OPERATIONS[:7])
    with planted(LeaksWhenItsSecondBufferFails):
        result = edgeattn_here("stress", "--backend", "planted")
    failed = [line for line in result.stdout.splitlines() if line.startswith("FAILED copy on write")]
    assert (result.returncode, len(failed)) == (1, 2)  # a copy in each of the two pools
    assert result.stdout.endswith(" survived, 200 bytes leaked\n")


def test_a_backend_that_goes_around_the_allocator_does_not_pass():
    with planted(lambda backend, layout, _: HostPool(backend, layout, HostAllocator())):
        result = edgeattn_here("stress", "--backend", "planted")
    assert result.returncode == 1
    assert "no memory through the allocator" in result.stderr


def test_mistakes_are_one_line(tmp_path):
    assert_mistake(edgeattn_here("stress", "--backend", "cpuu"), "cpuu")
    assert_mistake(edgeattn_here("stress", "--weights", "int4"), "--model")
    assert_mistake(edgeattn_here("stress", "--model", tmp_path / "absent"), "absent")
