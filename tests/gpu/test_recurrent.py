"""Recurrent state on the device: any cut of a sequence, what a token costs, and what goes wrong."""

from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import pytest

import edgeattn
import gpus
from chatmodels import write_chat_model
from edgeattn.gpu.gpu import Submit
from edgeattn.gpu.model import recurrent
from edgeattn.plugin import Target
from edgeattn.plugin.states import NO_SLOT, Recurring, Transition
from edgeattn.program.interpreter import interpret
from edgeattn.program.ops import Input
from edgeattn.testing import GuardedAllocator
from edgeattn.testing.samples import Sample
from sample_program import error

IDS = np.random.default_rng(0).integers(8, 250, 90).tolist()


class TwoOps(Sample):
    """With the builds of the tiny Qwen3.5, and a last key and column that fill no thread and no group."""

    def __init__(self):
        super().__init__(32)
        self.ops = {"x": Input("x", 2 * 27 + 2 * 70), "gates": Input("gates", 4)}
        self.ops["convolved"] = self.convolve("x", 4, 2 * 27 + 2 * 70, 0)
        self.ops["delta"] = self.delta_rule("convolved", "gates", (1, 2, 27, 70), 1)

    def host(self, rows, gates=1):
        return {"x": self.normal(rows, self.ops["x"].width), "gates": gates * self.normal(rows, 4)}


@contextmanager
def stepping(backend, sample, sizes=None):
    """A function that runs a step of (tokens, source, target), on a pool of six slots."""
    allocator, target, program = GuardedAllocator(), Target(0, 1), sample.program(sample.recurrent)
    with (
        closing(backend.compile(program, sample.files, [], (allocator, allocator), target)) as compiled,
        closing(backend.states(sizes or sample.state_sizes, allocator, target)) as pool,
    ):
        pool.resize(6)
        yield lambda host, *parts: compiled.run(0, host, [], Recurring(pool, [Transition(*x) for x in parts]))
    allocator.verify()


@pytest.mark.parametrize("gates", [1, 300])
@pytest.mark.parametrize("api", [pytest.param("opencl", marks=pytest.mark.slow), "vulkan"])
def test_sequences_that_take_several_dispatches_go_on_in_their_own_slots(api, gates, monkeypatch):
    monkeypatch.setattr(recurrent, "_MOST_ROWS", 32)
    sample, counts = TwoOps(), (31, 66, 1, 33)
    hosts = [sample.host(count + 1, gates) for count in counts]
    with stepping(gpus.need(api), sample) as step:
        prompts = {name: np.concatenate([each[name][:-1] for each in hosts]) for name in hosts[0]}
        first = step(prompts, *((count, NO_SLOT, slot) for slot, count in enumerate(counts)))
        for slot, (host, end) in enumerate(zip(hosts, np.cumsum(counts), strict=True)):
            last = step({name: x[-1:] for name, x in host.items()}, (1, slot, 5))
            right = interpret(sample.ops, sample.files, host)
            for name in sample.recurrent:
                assert error(np.r_[first[name][end - counts[slot] : end], last[name]], right[name]) < 1e-5


def test_transitions_and_pools_that_do_not_fit_are_refused():
    backend, sample = gpus.need("vulkan"), TwoOps()
    with stepping(backend, sample) as step:
        for parts in [
            *([(3, 0, target)] for target in (0, -1, 6)),
            *([(3, source, 0)] for source in (-2, 6)),
            *([(tokens, 0, 1)] for tokens in (2, 4)),
            *([(2, 0, 1), (1, *slots)] for slots in ((2, 1), (1, 2))),
            [(4, 0, 1), (-1, 2, 3)],
            [],
        ]:
            with pytest.raises(edgeattn.BadInput, match=r"rows|slots"):
                step(sample.host(3), *parts)
    convolution, delta = sample.state_sizes
    for sizes in ([convolution], [convolution, delta - 16]):
        with stepping(backend, sample, sizes) as step, pytest.raises(edgeattn.BadInput, match="its states"):
            step(sample.host(3), (3, NO_SLOT, 0))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("qwen3_5"), "qwen3_5_text")
    return lambda name, **options: edgeattn.load(
        folder, backend=name, kv="float32", weights="float32", **options
    )


@pytest.fixture(scope="module")
def right(load):
    with load("cpu") as model:
        return model.conversation().feed(IDS, all_logits=True)


def test_a_token_is_a_replay_on_other_slots_and_no_state_leaves_the_device(load, right):
    backend = gpus.need("vulkan")
    with load(backend.name) as model:
        decoder = model._scheduler.failover.decoder
        cache, forks = decoder.manager.new(), []
        for ids in (IDS[:30], IDS[30:31]):
            decoder.forward([(cache, ids)])
        for at in range(31, 37):
            forks += [cache.fork()] if at % 2 else []
            before, held = Counter(backend.counts), decoder.manager.nbytes
            np.testing.assert_allclose(decoder.forward([(cache, [IDS[at]])])[0], right[at], atol=1e-3)
            spent, grew = backend.counts - before, decoder.manager.nbytes > held
            assert (spent["submits"], spent["recordings"]) == (
                1 + grew,
                grew,
            )  # growth is one more, of copies
            assert spent["bytes read"] == right[at].nbytes and spent["bytes sent"] < 1024
        assert decoder.manager._state.slots.size == 5


def test_a_step_that_fails_on_the_device_leaves_the_state_as_it_was(load, right, monkeypatch):
    def interrupted(*arguments, run=Submit.run):
        run(*arguments)
        if arguments[2:] and arguments[2]:  # the submit that reads the logits
            raise KeyboardInterrupt

    with load(gpus.need("vulkan").name) as model, closing(model.conversation()) as chat:
        chat.feed(IDS[:30])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Submit, "run", interrupted)
            chat.feed([9] * 5)
        np.testing.assert_allclose(chat.feed(IDS[30:31]), right[30], atol=1e-3)
        assert chat._sequence.computed == 31


def test_more_states_than_a_buffer_holds_are_out_of_memory_and_none_is_lost(monkeypatch):
    """Buffers hold 512 KiB, through staging."""
    backend, values = gpus.register(monkeypatch, "cramped_vulkan"), np.arange(40_000, dtype=np.float32)
    with closing(backend.states([7, len(values)], GuardedAllocator(), Target(0, 1))) as pool:
        pool.resize(1)
        pool.write(1, 0, values)
        pool.resize(3)
        with pytest.raises(edgeattn.OutOfMemory, match="holds 3 recurrent states, and this needs 4"):
            pool.resize(4)
        pool.copy(0, 2)
        np.testing.assert_array_equal(pool.read(1, 2), values)


def test_a_wrong_delta_rule_fails_the_self_test_and_leaves_the_device_its_attention(load, right, monkeypatch):
    with load(gpus.register(monkeypatch, "wrong_delta_rule").name) as model:
        assert "self-test of recurrent layers: a delta rule of 32 is wrong" in model.report.obstacle
        np.testing.assert_allclose(model.conversation().feed(IDS[:20]), right[19], atol=1e-3)
