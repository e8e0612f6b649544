"""`auto` times the whole model on each device. The GPU is a software driver that is made to look real."""

import logging
from types import SimpleNamespace

import pytest

import edgeattn
import exports
import gpus
from chatmodels import write_chat_model
from edgeattn import testing
from edgeattn.decode.decoder import Decoder
from edgeattn.gpu.gpu import Submit
from edgeattn.plugin import choice, race


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def gpu(monkeypatch):
    backend = gpus.register(monkeypatch, "real_gpu", priority=99)
    monkeypatch.setattr(backend, "_hardware", backend.name)
    return backend


@pytest.fixture
def clock(monkeypatch, gpu):
    """A decoder's step takes `prefill` or `decode` seconds a token on the GPU, and 1 on the CPU."""
    clock = SimpleNamespace(now=0.0, prefill=1.0, decode=1.0, tokens={}, open=0, most_open=0)
    init, close = Decoder.__init__, Decoder.close

    def forward(decoder, batch):
        name, count = decoder.report.backend, len(batch[0][1])
        clock.tokens[name] = clock.tokens.get(name, 0) + count
        clock.now += 1e-4 * count * (1 if name == "cpu" else clock.prefill if count > 1 else clock.decode)

    def opened(*arguments, **options):
        init(*arguments, **options)
        clock.open += 1
        clock.most_open = max(clock.most_open, clock.open)

    def closed(decoder):
        clock.open -= 1
        close(decoder)

    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    for name, method in {"forward": forward, "__init__": opened, "close": closed}.items():
        monkeypatch.setattr(Decoder, name, method)
    return clock


def winner(model, **options):
    with edgeattn.load(model, **options) as loaded:
        return loaded.report.backend


@pytest.mark.parametrize(("prefill", "decode", "wins"), [(0.5, 2, True), (0.5, 4, False), (1.2, 0.1, True)])
def test_a_turn_counts_four_tokens_of_prompt_for_one_of_answer(chat, gpu, clock, prefill, decode, wins):
    clock.prefill, clock.decode = prefill, decode
    assert winner(chat) == (gpu.name if wins else "cpu")
    assert clock.most_open == 1


def test_it_times_once_for_each_setting_and_shows_that(chat, gpu, clock, monkeypatch):
    clock.decode, labels = 9, []
    assert winner(chat, progress=lambda label, *_: labels.append(label)) == "cpu"
    assert {f"Timing backend {name}, once" for name in (gpu.name, "cpu")} <= set(labels)

    clock.decode, clock.tokens = 0.1, {}
    choice._timed.clear()
    with monkeypatch.context() as patch:  # as in a new process, which must not load the loser's driver
        patch.setattr(choice.registry(), "_probed", {})
        patch.setattr(gpu, "probe", pytest.fail)
        assert winner(chat) == "cpu" and not clock.tokens
    assert winner(chat, prefill_size=64) == gpu.name
    monkeypatch.setattr(gpu, "_hardware", "a GPU with a new driver")
    assert winner(chat) == gpu.name


def test_a_slow_device_is_not_timed_for_long(chat, gpu, clock):
    clock.prefill = clock.decode = 10**5
    assert winner(chat) == "cpu"
    assert clock.tokens[gpu.name] <= 16 + 1 + 128 + 1 < clock.tokens["cpu"]


def test_a_gpu_that_fails_in_the_race_loses_and_leaves_nothing(chat, gpu, monkeypatch, caplog):
    def lose(*_):
        raise edgeattn.DeviceLost("the device was reset")

    allocator = testing.GuardedAllocator()
    monkeypatch.setattr(Submit, "run", lose)
    with caplog.at_level(logging.WARNING):
        assert winner(chat, allocator=allocator) == "cpu"
    assert "could not be timed: the device was reset" in caplog.text
    allocator.verify()


@pytest.mark.parametrize("gpu_seconds", [0.5, 2])
def test_a_session_runs_on_each_device_and_takes_the_faster(gpu, gpu_seconds, monkeypatch):
    run, clock = edgeattn.InferenceSession.run, SimpleNamespace(now=0.0)

    def timed(session, *arguments):
        clock.now += gpu_seconds if session.report.on_device else 1
        return run(session, *arguments)

    monkeypatch.setattr(edgeattn.InferenceSession, "run", timed)
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    session = edgeattn.InferenceSession(exports.path("genai-llama-fp32"))
    assert gpu.dispatches and session.report.backend == (gpu.name if gpu_seconds < 1 else "cpu")
