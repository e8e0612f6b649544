"""The stand-in's surface, its handles, and what it says of wrong feeds."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import edgeattn
import exports
from edgeattn.errors import BadInput
from exports import Loop, assert_close

IDS = np.random.default_rng(0).integers(3, 250, (3, 90))
KEY = "past_key_values.0.key"


@pytest.fixture(scope="module", params=["optimum-gpt2", "genai-llama-fp32"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def sessions(name):
    return edgeattn.InferenceSession(exports.path(name), threads=1), exports.plain(name)


@pytest.fixture
def loops(name, sessions):
    """Ours and onnxruntime's, 70 tokens in."""
    both = [Loop(each, name) for each in sessions]
    for loop in both:
        loop.step(IDS[:, :70])
    return both


def assert_go_on_alike(name, loops, rows=3):
    for at in (70, 71):
        assert_close(name, *(loop.step(IDS[:rows, at : at + 1]) for loop in loops))
    assert_close(name, *(loop.past[KEY] for loop in loops))


def pages(handle):
    return handle.snapshot.manager.capacity // 64


def test_an_int4_cache_ages_between_runs():
    name, ids = "optimum-llama", np.random.default_rng(1).integers(3, 250, (2, 330))
    ours = Loop(edgeattn.InferenceSession(exports.path(name), kv="int4", threads=1), name)
    theirs = Loop(exports.plain(name), name)

    def error(x, right):
        return np.linalg.norm(np.asarray(x) - right) / np.linalg.norm(right)

    for part in np.split(ids, [255, 256, 319], axis=1):
        theirs.past = {name: np.asarray(held) for name, held in ours.past.items()}
        assert error(ours.step(part), theirs.step(part)) < 0.04
    keys = [np.asarray(loop.past[KEY]) for loop in (ours, theirs)]
    assert error(*(x[:, :, :128] for x in keys)) == 0  # the last step aged only the third page
    assert 0.03 < error(*(x[:, :, 128:192] for x in keys)) < 0.13


def test_a_present_is_a_handle_that_reads_as_the_array(name, loops):
    handle, array = (loop.past[KEY] for loop in loops)
    assert not isinstance(handle, np.ndarray)
    assert (handle.shape, handle.dtype, handle.ndim, len(handle)) == (array.shape, array.dtype, 4, 3)
    for use in (
        np.asarray,
        lambda x: x[1, :, 5:9],
        lambda x: x[..., -3:, :],
        lambda x: x[:, :, ::2][:, :1],
        lambda x: x[None],
        lambda x: x[np.array([True, False, True])],
        lambda x: 2 * x - 1,
        lambda x: x.astype(np.float64).transpose(0, 2, 1, 3),
        lambda x: np.concatenate([x, x], axis=2),
        lambda x: np.take(x, [2, 2], axis=0),
        lambda x: pickle.loads(pickle.dumps(copy.deepcopy(x))),
        list,
    ):
        assert_close(name, use(handle), use(array))
    with pytest.raises(TypeError, match="read-only"):
        handle[0] = 0


def test_handles_that_are_fed_back_are_not_copied(name):
    loop = Loop(edgeattn.InferenceSession(exports.path(name), threads=1), name)
    loop.step(IDS[:1, :70])
    held = []
    for at in range(70, 90):
        held.append(loop.past[KEY])
        loop.step(IDS[:1, at : at + 1])
    assert pages(loop.past[KEY]) == 2


@pytest.mark.native
def test_an_older_handle_still_means_what_it_meant(name, loops):
    for loop in loops:
        past, mask = dict(loop.past), loop.mask
        for at in range(80, 85):
            loop.step(IDS[:, at : at + 1])
        loop.later, loop.past, loop.mask = loop.past[KEY], past, mask
    assert_go_on_alike(name, loops)
    assert_close(name, *(loop.later for loop in loops))


@pytest.mark.parametrize(
    ("edit", "rows", "tokens"),
    [
        (lambda x: x[[2, 0, 0]], 3, 70),  # a beam search
        (lambda x: x[:2, :, :66, :], 2, 66),  # a rollback
        (lambda x: x[..., :-7, :], 3, 63),
        (lambda x: x[:, :, 30:], 3, 40),
        (lambda x: x[:, :, :0], 3, 0),
        (np.array, 3, 70),
        (lambda x: x * np.float32(0.5), 3, 70),
    ],
)
def test_code_that_edits_the_cache_stays_right(name, loops, edit, rows, tokens):
    for loop in loops:
        loop.past = {key: edit(each) for key, each in loop.past.items()}
        loop.mask, loop.ids = loop.mask[:rows, :tokens], loop.ids[:rows]
    assert_go_on_alike(name, loops, rows)


def test_handles_in_the_wrong_places_are_read_as_arrays(name, loops):
    for loop in loops:
        loop.past = dict(zip(loop.past, reversed(loop.past.values()), strict=True))
    assert_go_on_alike(name, loops)


def test_a_handle_from_another_session_is_read_as_an_array(name, loops):
    loops[0].session = edgeattn.InferenceSession(exports.path(name), backend="reference")
    assert_go_on_alike(name, loops)


def test_pages_of_dropped_handles_are_used_again(name):
    session = edgeattn.InferenceSession(exports.path(name), threads=1)
    for _ in range(5):
        loop = Loop(session, name)
        loop.step(IDS[:1, :70])
    assert pages(loop.past[KEY]) == 2


def test_outputs_come_as_they_are_named(loops):
    feeds = [loop.feeds(IDS[:, :1]) for loop in loops]
    for names in (["present.1.value"], ["present.0.key", "logits", "logits"]):
        for ours, theirs in zip(
            *(loop.session.run(names, each) for loop, each in zip(loops, feeds, strict=True)), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_threads_may_share_a_session(name, sessions):
    def generate(row):
        loop = Loop(sessions[0], name)
        return [loop.step(IDS[row : row + 1, at : at + 1]) for at in range(20)]

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal(list(pool.map(generate, range(3))), [generate(row) for row in range(3)])


def test_onnxruntimes_own_arguments_are_taken_and_its_options_can_be_used_again(capfd):
    options = onnxruntime.SessionOptions()
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.disable_prepacking", "1")
    for name in ("genai-llama-fp32", "optimum-llama", "dynamo-llama-opset18"):
        ours = edgeattn.InferenceSession(str(exports.path(name)), options, providers=["CPUExecutionProvider"])
        theirs = onnxruntime.InferenceSession(str(exports.path(name)), options)
        assert_close(name, *(Loop(each, name).step(IDS) for each in (ours, theirs)))
        assert ours.get_modelmeta().producer_name == theirs.get_modelmeta().producer_name
        assert ours.get_session_options().get_session_config_entry("session.disable_prepacking") == "1"
        assert ours.get_providers() == ["CPUExecutionProvider"]
    assert options.execution_mode == onnxruntime.ExecutionMode.ORT_PARALLEL
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda feeds: feeds.pop("input_ids"), "needs input_ids"),
        (lambda feeds: feeds.update(labels=IDS), "no input 'labels'"),
        (
            lambda feeds: feeds.update(input_ids=IDS[:, :1].astype(np.int32)),
            "int32, but the model takes int64",
        ),
        (lambda feeds: feeds.update(input_ids=IDS[0, :3]), r"has the shape \(3,\)"),
        (lambda feeds: feeds.update(input_ids=IDS[:2, :1]), "input_ids has"),
        (lambda feeds: feeds.update(input_ids=IDS[:, :1] + 1000), "outside the model's vocabulary of 256"),
        (
            lambda feeds: feeds.update(attention_mask=np.ones((3, 75), np.int64)),
            "attention_mask (has 75|counts 74)",
        ),
        (lambda feeds: feeds.update(attention_mask=np.full((3, 71), 2)), "only 1"),
        (lambda feeds: feeds.update({KEY: feeds[KEY][:, :, :9]}), "has the shape|must cover"),
        (lambda feeds: feeds.update({KEY: np.asarray(feeds[KEY])[..., :8]}), f"{KEY} has the shape"),
        (
            lambda feeds: feeds.update({key: each[:2] for key, each in feeds.items() if "past" in key}),
            "2 rows",
        ),
    ],
)
@pytest.mark.native
def test_a_wrong_feed_is_named_and_nothing_is_lost(name, loops, spoil, message):
    feeds = copy.copy(loops[0]).feeds(IDS[:, :1])
    spoil(feeds)
    with pytest.raises(BadInput, match=message):
        loops[0].session.run(None, feeds)
    assert_go_on_alike(name, loops)


def test_a_full_context_is_named(name, sessions):
    loop = Loop(sessions[0], name)
    loop.step(np.ones((1, 511), np.int64))
    loop.step(IDS[:1, :1])
    with pytest.raises(BadInput, match="context is full at 512"):
        loop.step(IDS[:1, :1])


def test_one_row_of_positions_serves_a_batch():
    name = "optimum-llama"
    both = edgeattn.InferenceSession(exports.path(name)), exports.plain(name)
    assert_close(name, *(Loop(each, name, position_ids=np.arange(90)[None]).step(IDS) for each in both))


def test_a_library_may_subclass_the_session_and_use_it_as_it_uses_onnxruntimes():
    class Wrapped(edgeattn.InferenceSession):
        def __init__(self, path):
            super().__init__(path, None, [("CPUExecutionProvider", {})], None, disabled_optimizers=[])
            self.disable_fallback()

    name = "optimum-llama"
    path = str(exports.path(name))
    ours, theirs = Wrapped(path), onnxruntime.InferenceSession(path)
    assert ours._model_path == theirs._model_path
    assert_close(name, *(Loop(each, name).step(IDS) for each in (ours, theirs)))
