"""An int8 session whose keys no made-up feeds can show learns their outliers from the real ones."""

import numpy as np
import pytest

from graphs import fused, model, normal, plain

HEADS, DIM = 2, 32
GAIN = np.ones((HEADS, DIM), np.float32)
GAIN[:, [1, 6, 20]] = 8, 128, 32
GAIN = GAIN.ravel()


def off(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def tokens(count, seed=0):
    q, k, v = (normal(2, count, HEADS * DIM, seed=3 * seed + each) for each in range(3))
    return {"q": q / GAIN, "k": k * GAIN, "v": v}


def test_keys_that_are_inputs_of_the_graph():
    graph = model("""
        g (float[B, S, 64] q, float[B, S, 64] k, float[B, S, 64] v) => (float[B, S, 64] y) {
            y = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, v)
        }""")
    session = fused(graph, kv="int8", strict=True)
    assert off(session.run(None, tokens(80))[0], plain(graph).run(None, tokens(80))[0]) < 0.02


@pytest.mark.parametrize("first", [1, 40, 300])
@pytest.mark.parametrize("imported", [False, True], ids=["handles", "arrays"])
def test_keys_that_are_inputs_and_kept(first, imported):
    graph = model("""
        g (float[B, S, 64] q, float[B, S, 64] k, float[B, S, 64] v,
           float[B, 2, P, 32] past_key, float[B, 2, P, 32] past_value, int32[B] last, int32 total)
          => (float[B, S, 64] y, float[B, 2, T, 32] present_key, float[B, 2, T, 32] present_value) {
            y, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads = 2, kv_num_heads = 2> (q, k, v, past_key, past_value, last, total)
        }""")
    sessions, total = (fused(graph, kv="int8", strict=True), plain(graph)), 0
    pasts, outs = [[np.zeros((2, HEADS, 0, DIM), np.float32)] * 2] * 2, ([], [])
    for step, count in enumerate([first] + [1] * 24):
        total += count
        lengths = {"last": np.full(2, total - 1, np.int32), "total": np.array(total, np.int32)}
        for at, session in enumerate(sessions):
            past = dict(zip(("past_key", "past_value"), pasts[1 if imported else at], strict=True))
            y, *pasts[at] = session.run(None, tokens(count, step) | lengths | past)
            outs[at].append(y)
    assert off(*(np.concatenate(each[1:], axis=1) for each in outs)) < 0.02


def test_a_graph_that_does_not_run_on_made_up_feeds():
    graph = model(
        """
        g (float[B, N] flat) => (float[B, 77, 64] y) {
            x = Reshape (flat, shape)
            q = Div (x, gain)
            k = Mul (x, gain)
            y = com.microsoft.MultiHeadAttention <num_heads = 2, scale = 0.1> (q, k, x)
        }""",
        shape=np.array([0, 77, 64]),
        gain=GAIN,
    )
    feeds, session = {"flat": normal(1, 77 * 64)}, fused(graph, kv="int8", strict=True)
    assert off(session.run(None, feeds)[0], plain(graph).run(None, feeds)[0]) < 0.02
