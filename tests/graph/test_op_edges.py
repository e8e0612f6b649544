"""Where onnxruntime's attention ops surprise, and feeds that fusing did not foresee."""

import numpy as np
import pytest

import edgeattn
from edgeattn.errors import BadInput
from edgeattn.graph import fuse_model
from graphs import assert_agrees, fused, model, normal, plain
from opcases import in_place

ANGLES = normal(30, 8)
PASTS = ("past_key", "past_value")


def grouped(attributes="", inputs="", extra="", lengths=""):
    fed = "" if lengths else ", int32[B] last, int32[1] total"
    text = f"""
    g (float[B, S, 32] q, float[B, S, 16] k, float[B, S, 16] v, float[B, 1, P, 16] past_key,
       float[B, 1, P, 16] past_value {fed} {inputs})
      => (float[B, S, 32] out, float[B, 1, U, 16] present_key, float[B, 1, U, 16] present_value) {{
        {lengths}
        out, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1 {attributes}>
            (q, k, v, past_key, past_value, last, total, cos, sin {extra})
    }}"""
    return model(text, cos=np.cos(ANGLES), sin=np.sin(ANGLES), one=np.array([1]))


def step(tokens, ends, total, slots=0, **more):
    batch, sizes = len(ends), {"q": 32, "k": 16, "v": 16}
    feeds = {name: normal(batch, tokens, size, seed=ord(name) + ends[0]) for name, size in sizes.items()}
    feeds |= {name: np.zeros((batch, 1, slots, 16), np.float32) for name in PASTS}
    for seed, name in enumerate(PASTS):
        for row, end in zip(feeds[name], ends, strict=True):
            row[:, : max(end - tokens, 0)] = normal(max(end - tokens, 0), 16, seed=seed)
    return feeds | {"last": np.array(ends, np.int32) - 1, "total": np.array([total], np.int32), **more}


@pytest.fixture
def never_falls_back(caplog):
    yield
    assert not caplog.get_records("call")


@pytest.mark.usefixtures("never_falls_back")
class TestFused:
    def test_a_bias_is_as_wide_as_the_total_length_and_not_as_the_longest_row(self):
        graph = grouped(inputs=", float[1, 1, S, T] bias", extra=', "", bias')
        assert assert_agrees(graph, step(1, [4], 8, slots=8, bias=normal(1, 1, 1, 8)))[0]

    @pytest.mark.parametrize("attributes", ["", ", softcap = 2.0", ", local_window_size = 2"])
    def test_a_query_whose_bias_is_all_the_lowest_float(self, attributes):
        graph, steps = grouped(attributes, ", float[1, 1, S, T] bias", ', "", bias'), []
        for tokens, total in ((4, 4), (1, 4), (2, 5), (1, 1)):
            bias = normal(1, 1, tokens, total)
            bias[..., -1, :] = np.finfo(np.float32).min
            steps.append(step(tokens, [total], total, slots=total - tokens, bias=bias))
        assert assert_agrees(graph, *steps)[0]

    def test_a_first_prompt_counts_on_from_its_first_position_and_other_steps_read_each(self):
        graph = grouped(", do_rotary = 1", ", int64[B, S] positions", ", positions")
        first = step(3, [3, 3], 3, positions=np.array([[5, 0, 9], [2, 7, 7]]))
        assert assert_agrees(graph, first, step(3, [5], 5, slots=2, positions=np.array([[5, 0, 9]])))[0]

    def test_a_first_prompts_padding_is_computed_and_stored(self):
        assert assert_agrees(grouped(", do_rotary = 1"), step(4, [4, 1, 2], 4))[0]

    def test_a_present_has_the_total_length_though_every_row_is_shorter(self):
        assert assert_agrees(grouped(), step(1, [3, 2], 7, slots=6))[0]

    def test_a_mask_whose_rows_end_apart_has_a_new_token_in_each(self):
        lengths = """ends = ReduceSum<keepdims = 0>(mask, one)  less = Sub(ends, one)
            last = Cast<to = 6>(less)
            width = Shape<start = 1>(mask)  total = Cast<to = 6>(width)"""
        feeds = step(1, [5, 2], 8, slots=8, mask=(np.arange(8) < [[5], [2]]).astype(np.int64))
        del feeds["last"], feeds["total"]
        assert assert_agrees(grouped(inputs=", int64[B, T] mask", lengths=lengths), feeds)[0]

    def test_sinks_that_are_fed_may_change_from_run_to_run(self):
        graph = grouped(inputs=", float[2] sinks", extra=', "", "", sinks')
        assert assert_agrees(graph, *(step(2, [2], 2, sinks=normal(2, seed=n)) for n in (0, 1, 1, 0)))[0]

    @pytest.mark.parametrize("option", ["do_rotary = 1, rotary_interleaved", "do_rotary", "smooth_softmax"])
    def test_an_option_of_two_is_off(self, option):
        assert assert_agrees(grouped(f", {option} = 2"), step(3, [3], 3))[0]

    def test_presents_may_be_listed_twice(self):
        twice = grouped()
        twice.graph.output.extend(list(twice.graph.output[1:]))
        assert assert_agrees(twice, step(3, [3], 3))[0]
        assert b"GroupQueryAttention" not in fuse_model(twice.SerializeToString()).graph

    @pytest.mark.parametrize("kv", [None, "int8"])
    def test_a_buffers_unused_slots_come_back_as_they_went_in(self, kv):
        buffers = {name: normal(2, 1, 12, 16, seed=seed) for seed, name in enumerate(PASTS)}
        buffers["past_key"][:, :, -1] = np.nan
        ours, theirs, handles = fused(grouped(), kv=kv), plain(grouped()), buffers
        # A padded prompt, two tokens, a rollback, and a jump into slots that no step wrote.
        for tokens, ends in ((3, [3, 1]), (1, [4, 2]), (1, [5, 3]), (1, [2, 4]), (1, [9, 5])):
            feeds = step(tokens, ends, tokens if tokens > 1 else 12, slots=12)
            results, expected = ours.run(None, feeds | handles), in_place(theirs, feeds | buffers)
            for result, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(result, wanted, atol=0.1 if kv else 2e-5)
            np.testing.assert_array_equal(results[1][[1, 0]][:, :, 9:], expected[1][[1, 0]][:, :, 9:])
            handles, buffers = (dict(zip(PASTS, each[1:], strict=True)) for each in (results, expected))

    def test_a_present_does_not_change_with_the_buffer_that_was_fed(self):
        feeds = step(1, [2], 2, slots=4) | {"past_value": np.ones((1, 1, 4, 16), np.float32)}
        present = fused(grouped()).run(["present_value"], feeds)[0]
        feeds["past_value"][:] = 7
        assert (present[:, :, 2:] == 1).all()

    @pytest.mark.parametrize("queries", [1, 2])
    def test_the_last_query_of_multi_head_attention_sees_every_new_key(self, queries):
        text = """g (float[1, S, 8] q, float[1, L, 8] k, float[1, L, 8] v) => (float[1, S, 8] out) {
            out = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v) }"""
        feeds = {"q": normal(1, queries, 8), "k": normal(1, 4, 8), "v": normal(1, 4, 8, seed=1)}
        assert assert_agrees(model(text), feeds)[0]


def test_a_window_of_zero_is_left():
    _, (reason,) = assert_agrees(grouped(", local_window_size = 0"), step(3, [3], 3))
    assert "window of 0" in reason


def test_a_total_length_that_the_feeds_do_not_tell_is_left():
    lengths = "last = Identity(ends)  most = ReduceMax(ends)  total = Add(most, most)"
    feeds = step(1, [3], 4, slots=6)
    feeds["ends"], _ = feeds.pop("last"), feeds.pop("total")
    _, (reason,) = assert_agrees(grouped(inputs=", int32[B] ends", lengths=lengths), feeds)
    assert "total length" in reason


@pytest.mark.parametrize(
    ("options", "part"),
    [({"attributes": ", dropout = 0.5"}, "attribute 'dropout'"), ({"extra": ', ""' * 8 + ", q"}, "input 17")],
)
def test_what_a_later_onnxruntime_may_add_to_an_op_leaves_it_unfused(options, part):
    (left,) = fuse_model(grouped(**options).SerializeToString()).manifest.left
    assert part in left.reason


def shared_keys():
    """No new keys, though the model names one size for them and for the queries."""
    return step(2, [6], 4, slots=4, last=np.array([3], np.int32)) | dict.fromkeys("kv", normal(1, 0, 16))


def test_feeds_that_only_onnxruntime_can_run_go_there_with_one_warning(caplog):
    assert assert_agrees(grouped(), shared_keys(), step(3, [3], 3), shared_keys())[0]
    (warning,) = caplog.messages
    assert "run in onnxruntime" in warning
    assert "k has the shape" in warning


def test_handles_go_to_onnxruntime_and_come_back():
    ours, theirs = fused(grouped()), plain(grouped())
    our_past, their_past = {}, {}
    for feeds in (step(4, [4], 4), shared_keys(), step(1, [5], 5, slots=4)):
        results, expected = ours.run(None, feeds | our_past), theirs.run(None, feeds | their_past)
        np.testing.assert_allclose(results[0], expected[0], atol=2e-5)
        our_past, their_past = (dict(zip(PASTS, each[1:], strict=True)) for each in (results, expected))


def test_feeds_that_onnxruntime_cannot_run_either_get_our_message(caplog):
    with pytest.raises(BadInput, match=r"k has the shape \(1, 1, 16\)"):
        fused(grouped()).run(None, shared_keys() | dict.fromkeys("kv", normal(1, 1, 16)))
    assert not caplog.messages


def test_a_model_file_that_was_replaced_is_not_run_in_place_of_the_sessions_own(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(grouped().SerializeToString())
    first, second = (edgeattn.InferenceSession(path, backend="cpu") for _ in range(2))
    expected = plain(grouped()).run(["out"], shared_keys())
    np.testing.assert_allclose(first.run(["out"], shared_keys()), expected, atol=2e-5)
    path.write_bytes(grouped(", scale = 3.0").SerializeToString())
    np.testing.assert_allclose(first.run(["out"], shared_keys()), expected, atol=2e-5)
    with pytest.raises(BadInput, match="k has the shape"):
        second.run(["out"], shared_keys())
