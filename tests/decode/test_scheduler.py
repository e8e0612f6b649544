"""The scheduler on its own. The right logits are plain onnxruntime's, on one whole sequence at a time."""

import itertools
import linecache
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import onnxruntime
import pytest

import edgeattn
from checkpoints import write_checkpoint
from edgeattn.decode.failover import Failover
from edgeattn.decode.request import DecodeRequest
from edgeattn.decode.scheduler import MAX_BATCH, Scheduler
from edgeattn.graph import fuse_decoder
from edgeattn.plugin import HostAllocator
from edgeattn.program.fused import Fused
from edgeattn_models import convert
from forking import PATIENCE, in_child

PAGE = 64 * 2 * 2 * 2 * 16 * 4  # bytes: tokens, layers, keys and values, heads, dim, float32
CHUNK = 32


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, 256, length).astype(np.int32)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    for name in ("onnx", "fused"):
        (folder / name).mkdir()
    path = convert(write_checkpoint(folder / "checkpoint"), folder / "onnx", weights="float32")
    fuse_decoder(path, folder / "fused")
    return path, folder / "fused"


@pytest.fixture(scope="module")
def plain(graph):
    session = onnxruntime.InferenceSession(graph[0])
    past = np.zeros((1, 2, 0, 16), np.float32)

    def run(tokens):
        ids = np.array([tokens], np.int64)
        known = {"input_ids": ids, "attention_mask": ids * 0 + 1}
        return session.run(["logits"], {x.name: known.get(x.name, past) for x in session.get_inputs()})[0][0]

    return run


@pytest.fixture
def make(graph):
    """A scheduler whose `steps` lists how many tokens each sequence had in each step that ran."""

    def run(backend="cpu", budget=None, progress=None, before_step=lambda batch: None):
        options = {"kv": "float32", "threads": 1, "budget": budget, "prefill_size": CHUNK}
        failover = Failover(Fused.read(graph[1]), backend, HostAllocator(), **options)
        scheduler = stack.enter_context(
            closing(Scheduler(failover, context=512, budget=budget, progress=progress))
        )
        forward, scheduler.steps = failover.decoder.forward, []

        def recorded(batch, **options):
            before_step(batch)
            logits = forward(batch, **options)
            scheduler.steps.append([len(tokens) for _, tokens in batch])
            return logits

        failover.decoder.forward = recorded
        return scheduler

    with ExitStack() as stack:
        yield run


class Greedy(DecodeRequest):
    """Wants `count` tokens after a prompt."""

    def __init__(self, scheduler, tokens, count):
        super().__init__(scheduler.prefixes.new())
        self.scheduler, self.count, self.seen = scheduler, count, []
        scheduler.add(self, tokens)

    @property
    def finished(self):
        return len(self.seen) == self.count

    def go_on(self):
        self.seen.append(self.result())
        if self.finished:
            self.scheduler.cancel(self, retire=True)
        else:
            self.scheduler.add(self, np.append(self.tokens, self.seen[-1].argmax()), self.tokens)

    def read(self):
        while not self.finished:
            self.scheduler.wait([self])
            self.go_on()
        return self

    def assert_as_alone(self, plain):
        np.testing.assert_allclose(self.seen, plain(self.tokens)[-self.count :], atol=1e-3)


def advance(scheduler, steps):
    for _ in range(steps):
        for request in scheduler.step():
            request.go_on()


def finish(scheduler, requests, plain):
    for _ in range(5000):
        if all(each.finished for each in requests):
            break
        advance(scheduler, 1)
    for each in requests:
        each.assert_as_alone(plain)


def assert_holds_nothing(scheduler):
    scheduler.trim()
    assert (scheduler.step(), scheduler.failover.decoder.manager.nbytes) == ([], 0)


def test_a_lone_prompt_is_read_in_whole_chunks_and_reports_its_progress(make, plain):
    calls = []
    scheduler = make(progress=lambda *call: calls.append(call))
    Greedy(scheduler, prompt(150), 3).read().assert_as_alone(plain)
    assert scheduler.steps == [[32], [32], [32], [32], [22], [1], [1]]
    assert calls == [("Reading the prompt", done, 150) for done in (32, 64, 96, 128, 150)]


def test_a_long_prompt_that_arrives_mid_answer_costs_the_answer_no_step(make, plain):
    scheduler = make()
    first = Greedy(scheduler, prompt(5), 20)
    advance(scheduler, 3)
    second = Greedy(scheduler, prompt(310), 4)
    advance(scheduler, 10)
    assert scheduler.steps[3:] == [[1, CHUNK - 1]] * 10
    assert (len(first.seen), len(second.seen)) == (13, 1)
    finish(scheduler, [first, second], plain)


def test_short_prompts_pass_a_long_one_but_do_not_starve_it(make, plain):
    scheduler = make()
    long, short = Greedy(scheduler, prompt(160), 1), []
    for seed in range(10):
        short += [Greedy(scheduler, prompt(8, 3 * seed + each), 1) for each in range(3)]
        advance(scheduler, 1)
        assert short[0].finished
    assert long.finished
    assert max(map(sum, scheduler.steps)) == CHUNK
    finish(scheduler, [long, *short], plain)


def test_prompts_that_arrive_together_compute_their_common_start_once(make, plain):
    scheduler = make()
    requests = [Greedy(scheduler, np.append(prompt(200), prompt(9, seed)), 2) for seed in range(6)]
    finish(scheduler, requests, plain)
    assert sum(map(sum, scheduler.steps)) <= 200 + 6 * (9 + 1 + 15)  # fewer than 16 are not worth sharing


def test_more_requests_than_a_batch_holds_take_their_turn(make, plain):
    scheduler = make()
    finish(scheduler, [Greedy(scheduler, prompt(2, seed), 5) for seed in range(MAX_BATCH + 5)], plain)
    assert max(map(len, scheduler.steps)) == MAX_BATCH


def test_every_row_of_logits_comes_from_steps_that_others_share(make, plain):
    scheduler, tokens = make(), prompt(100)
    others = [Greedy(scheduler, prompt(length), 9) for length in (3, 70)]
    request = DecodeRequest(scheduler.prefixes.new())
    scheduler.add(request, tokens, rows=60)
    while request.pending:
        for each in set(scheduler.step()) - {request}:
            each.go_on()
    np.testing.assert_allclose(request.result(), plain(tokens)[-60:], atol=1e-3)
    finish(scheduler, others, plain)


def test_nothing_is_computed_for_a_request_that_has_not_asked_again(make):
    scheduler = make()
    paused = Greedy(scheduler, prompt(5), 9)
    assert scheduler.step() == [paused]
    Greedy(scheduler, prompt(7), 3).read()
    assert scheduler.steps == [[5], [7], [1], [1]]


@pytest.mark.parametrize("steps", [0, 2, 9])
def test_a_cancelled_request_gets_no_more_work_and_its_pages_go_back(make, plain, steps):
    scheduler = make()
    kept, cancelled = Greedy(scheduler, prompt(5), 12), Greedy(scheduler, prompt(150), 50)
    advance(scheduler, steps)
    scheduler.cancel(cancelled, retire=True)
    with pytest.raises(edgeattn.Error, match="cancelled"):
        cancelled.read()
    finish(scheduler, [kept], plain)
    assert {len(step) for step in scheduler.steps[steps:]} == {1}
    assert_holds_nothing(scheduler)


def test_under_a_budget_requests_wait_and_the_oldest_loses_no_work(make, plain):
    scheduler = make("reference", budget=4 * PAGE)
    requests = [Greedy(scheduler, prompt(length), 20) for length in (120, 110, 60, 230, 50, 5)]
    finish(scheduler, requests, plain)
    assert requests[0].sequence.computed == 120 + 19
    assert max(map(len, scheduler.steps)) > 1
    assert_holds_nothing(scheduler)


def test_under_a_budget_a_paused_request_lends_its_pages(make, plain):
    scheduler = make("reference", budget=2 * PAGE)
    paused = Greedy(scheduler, prompt(100), 3)
    scheduler.wait([paused])
    Greedy(scheduler, prompt(101), 3).read().assert_as_alone(plain)
    paused.read().assert_as_alone(plain)


def test_a_waiting_request_leaves_the_pages_of_another_thread_that_is_between_tokens(
    make, plain, monkeypatch
):
    monkeypatch.setattr("edgeattn.decode.scheduler._PLACE_KEPT", PATIENCE)
    scheduler = make("reference", budget=2 * PAGE)
    with ThreadPoolExecutor(1) as thread:
        older = thread.submit(Greedy, scheduler, prompt(100), 3).result()
        younger = Greedy(scheduler, prompt(101), 3)
        scheduler.wait([older])
        count = len(scheduler.steps)
        assert (scheduler.step(), len(scheduler.steps)) == ([], count)
        thread.submit(older.read).result().assert_as_alone(plain)
    younger.read().assert_as_alone(plain)
    assert older.sequence.computed == 102


def test_a_request_that_memory_cannot_hold_fails_alone(make, plain):
    scheduler = make("reference", budget=3 * PAGE)
    idle = scheduler.prefixes.new()
    scheduler.logits(idle, prompt(10))
    large, small = Greedy(scheduler, prompt(150), 1), Greedy(scheduler, prompt(40), 40)
    while large.pending:
        if small in scheduler.step():
            small.go_on()
    with pytest.raises(edgeattn.OutOfMemory, match="150 tokens need"):
        large.result()
    scheduler.cancel(large)
    finish(scheduler, [small], plain)
    assert len(idle.cache) == 10


def test_bad_tokens_and_a_full_context_fail_only_their_own_request(make, plain):
    scheduler = make()
    good, bad = Greedy(scheduler, prompt(5), 4), Greedy(scheduler, np.array([1, 9999], np.int32), 1)
    with pytest.raises(ValueError, match="beyond the model's context"):
        Greedy(scheduler, prompt(513), 1)
    good.read().assert_as_alone(plain)
    with pytest.raises(ValueError, match="9999"):
        bad.read()


def test_a_progress_function_that_raises_fails_only_the_long_prompt(make, plain):
    scheduler = make(progress=lambda *_: 1 / 0)
    short, long = Greedy(scheduler, prompt(5), 4), Greedy(scheduler, prompt(200), 1)
    short.read().assert_as_alone(plain)
    with pytest.raises(ZeroDivisionError):
        long.read()


def test_ctrl_c_in_a_shared_step_ends_only_the_call_that_ran_it(make, plain):
    def interrupt(batch):
        if len(batch) == 2 and len(batch[1][0]) > CHUNK:
            raise KeyboardInterrupt

    scheduler = make(before_step=interrupt)
    other, sequence = Greedy(scheduler, prompt(300), 3), scheduler.prefixes.new()
    with pytest.raises(KeyboardInterrupt):
        scheduler.logits(sequence, prompt(100))
    finish(scheduler, [other], plain)
    np.testing.assert_allclose(scheduler.logits(sequence, prompt(100)), plain(prompt(100))[-1], atol=1e-3)
    del sequence
    assert_holds_nothing(scheduler)


def test_a_second_call_on_one_sequence_is_an_error_and_no_hang(make):
    scheduler = make()
    first = Greedy(scheduler, prompt(5), 1)
    scheduler.logits(first.sequence, prompt(6))
    with pytest.raises(ValueError, match="two calls"):
        first.read()


@pytest.mark.parametrize("budget", [None, 3 * PAGE])
def test_threads_share_steps_and_each_gets_its_own_answer(make, plain, budget):
    scheduler = make("reference", budget=budget, before_step=lambda _: time.sleep(0.004))
    together = threading.Barrier(6)

    def read(seed):
        request = Greedy(scheduler, prompt(20 + 9 * seed), 15)
        together.wait(PATIENCE)
        return request.read()

    with ThreadPoolExecutor(6) as threads:
        for request in list(threads.map(read, range(6))):
            request.assert_as_alone(plain)
    assert max(map(len, scheduler.steps)) > 1
    assert_holds_nothing(scheduler)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("readers", [1, 3])
def test_other_threads_prompts_keep_the_lock_from_a_caller_for_one_step(make, readers):
    begun, over = threading.Event(), threading.Event()

    def hold_until_all_have_queued(_):
        begun.set()
        until(lambda: over.is_set() or len(scheduler.lock.queue) == readers)

    scheduler = make(before_step=hold_until_all_have_queued)
    with ThreadPoolExecutor(readers) as threads:
        reading = [threads.submit(Greedy(scheduler, prompt(500, seed), 1).read) for seed in range(readers)]
        try:
            for count in range(1, 11):
                assert begun.wait(PATIENCE)
                with scheduler.lock:
                    assert len(scheduler.steps) == count
                    begun.clear()
        finally:
            over.set()
    assert all(each.result().finished for each in reading)


def test_ctrl_c_at_any_line_of_a_wait_for_the_lock_leaves_it_to_others(make):
    lock = make().lock

    def hold(held, over):
        with lock:
            held.set()
            until(lambda: lock.queue or over.is_set())

    def interrupted_at(line):
        lines, held, over = itertools.count(), threading.Event(), threading.Event()

        def trace(frame, event, _):
            place = frame.f_code.co_filename, frame.f_lineno
            if event == "line" and "with " not in linecache.getline(*place) and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_globals["__name__"] == type(lock).__module__ else None

        holder = threading.Thread(target=hold, args=(held, over), daemon=True)
        holder.start()
        assert held.wait(PATIENCE)
        sys.settrace(trace)
        try:
            with lock:
                return False
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
            over.set()
            holder.join()

    assert next(line for line in itertools.count() if not interrupted_at(line)) > 8
    assert not lock.queue


def test_a_forked_child_does_not_queue_behind_its_parents_threads(make):
    scheduler = make()
    with ThreadPoolExecutor(1) as thread, scheduler.lock:
        thread.submit(scheduler.trim)
        until(lambda: scheduler.lock.queue)
        assert in_child(lambda: len(scheduler.lock.queue)) == 0


def test_a_forked_child_does_not_work_for_its_parents_other_threads(make, plain):
    scheduler = make()
    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(Greedy, scheduler, prompt(200), 2).result()
    ours = Greedy(scheduler, prompt(5), 4)
    advance(scheduler, 1)

    def work():
        ours.read()
        assert_holds_nothing(scheduler)
        return scheduler.steps[1:], ours.seen

    steps, seen = in_child(work)
    assert steps == [[1]] * 3
    finish(scheduler, [ours, theirs], plain)
    np.testing.assert_allclose(seen, ours.seen, atol=1e-3)
