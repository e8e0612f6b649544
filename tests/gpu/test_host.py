"""What a whole model asks of the host: growth, queued submits, barriers and working memory."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest

import edgeattn
import gpus
from chatmodels import write_chat_model
from edgeattn.gpu.device import Device, Recording
from edgeattn.gpu.model import executable
from edgeattn.testing import GuardedAllocator

IDS = np.random.default_rng(0).integers(3, 250, 600).tolist()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("chat"))
    return lambda name, **options: edgeattn.load(
        folder, backend=name, **{"kv": "float32", "weights": "float32"} | options
    )


@pytest.fixture(scope="module")
def right(load):
    with load("cpu") as model:
        return model.conversation().feed(IDS[:140], all_logits=True)


def test_a_token_that_grows_the_cache_is_two_submits_and_keeps_its_recording(backend, load, right):
    with load(backend.name) as model, closing(model.conversation()) as chat:
        chat.feed(IDS[:127])
        chat.feed(IDS[127:128])
        before, held = Counter(backend.counts), model.cache_nbytes
        logits = [chat.feed([each]) for each in IDS[128:130]]
        spent = backend.counts - before
        assert model.cache_nbytes > held
    np.testing.assert_allclose(logits, right[128:130], atol=1e-3)
    assert (spent["submits"], spent["recordings"]) == (2 + 1, 1)  # the one recording is the copy


@pytest.mark.slow
def test_a_token_that_ages_a_page_keeps_its_recording_and_reads_back_only_logits(backend, load):
    def last_logits(name):
        with load(name, kv="int4") as model, closing(model.conversation()) as chat:
            for ids in (IDS[:256], IDS[256:382], IDS[382:383]):
                chat.feed(ids)
            before = Counter(backend.counts)
            return [chat.feed([each]) for each in IDS[383:386]], backend.counts - before

    logits, spent = last_logits(backend.name)
    right, _ = last_logits("cpu")
    assert np.linalg.norm(np.subtract(logits, right)) < 0.1 * np.linalg.norm(right)
    # One submit grows the aged pages, and one ages.
    assert (spent["submits"], spent["recordings"], spent["reads"]) == (3 + 2, 2, 3)


class Only:
    """Has no more than a protocol asks for."""

    def __init__(self, protocol, real, **own):
        names = [name for name in (*vars(protocol), *protocol.__annotations__) if not name.startswith("_")]
        vars(self).update({name: getattr(real, name) for name in names} | own)


def test_a_device_with_nothing_optional_grows_and_runs_long_work(load, right, monkeypatch):
    monkeypatch.setattr(executable, "SUBMIT_WORK", 2**18)
    backend = gpus.register(monkeypatch, "vulkan")
    gpu = backend.gpu(0)
    real = gpu.device
    gpu.device = Only(Device, real, record=lambda *x, timed: Only(Recording, real.record(*x, timed=timed)))
    with load(backend.name) as model, closing(model.conversation()) as chat:
        logits = [chat.feed(IDS[:127]), *(chat.feed([each]) for each in IDS[127:130])]
    np.testing.assert_allclose(logits, right[126:130], atol=1e-3)


def test_a_prompts_submits_are_queued_ahead_with_barriers_for_compute_alone(load, right, monkeypatch):
    monkeypatch.setattr(executable, "SUBMIT_WORK", 2**18)
    calls, stages = [], Counter()

    def noted(letter):
        return lambda real, *given: calls.append(letter) or real(*given)

    def barrier(real, *given):
        stages[given[1:3]] += 1
        real(*given)

    with load(gpus.need("vulkan").name) as model, monkeypatch.context() as patch:
        gpus.spy_on_vulkan(
            patch, vkQueueSubmit=noted("s"), vkWaitForFences=noted("w"), vkCmdPipelineBarrier=barrier
        )
        np.testing.assert_allclose(model.conversation().feed(IDS[:40]), right[39], atol=1e-3)
    import vulkan

    submits, compute = calls.count("s"), vulkan.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
    assert submits > 4 and "".join(calls) == "sss" + "ws" * (submits - 3) + "www"
    assert stages[compute, compute] == stages.total() - submits > 0  # each submit's last is for the host


def test_a_trim_leaves_only_the_pages_in_use(backend, load):
    allocator = GuardedAllocator()
    with load(backend.name, allocator=allocator) as model, closing(model.conversation()) as chat:
        weights = allocator.held
        chat.feed(IDS[:100])
        assert allocator.held - weights > model.cache_nbytes
        model.trim()
        assert allocator.held - weights == model.cache_nbytes


@pytest.mark.parametrize("budget", ["200k", "330k"])
def test_under_a_budget_a_sequence_slides_at_one_place_however_it_is_fed(load, budget):
    with load(gpus.need("vulkan").name, budget=budget, on_full="slide") as model:
        with closing(model.conversation()) as chat:
            whole = chat.feed(IDS)
            assert chat._sequence.dropped
        with closing(model.conversation()) as chat:
            for start in range(0, len(IDS), 25):
                pieces = chat.feed(IDS[start : start + 25])
            assert chat._sequence.limit is None  # memory never ran out for a lone token
    np.testing.assert_allclose(pieces, whole, atol=1e-3)
