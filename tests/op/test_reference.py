"""The reference against the definition, written as loops over numbers."""

import math
from dataclasses import replace

import numpy as np
import pytest

from edgeattn.op import Rope, checks, reference


def by_loops(q, k, v, *, causal, scale=None, window=None, softcap=None, alibi=None, sinks=None, mask=None):
    (heads, queries, dim), (kv_heads, keys, value_dim) = q.shape, v.shape
    out = np.zeros((heads, queries, value_dim))
    for head, query in np.ndindex(heads, queries):
        kv_head, position = head // (heads // kv_heads), keys - queries + query
        weights = {}
        for key in range(keys):
            if (causal and key > position) or (window and key <= position - window):
                continue
            score = math.fsum(q[head, query] * k[kv_head, key]) * (scale or 1 / math.sqrt(dim))
            if softcap:
                score = softcap * math.tanh(score / softcap)
            if alibi is not None:
                score += alibi[head] * (key - position)
            if mask is not None:
                score += (
                    (0 if mask[query, key] else -math.inf) if mask.dtype == bool else float(mask[query, key])
                )
            weights[key] = math.exp(score)
        total = sum(weights.values()) + (0 if sinks is None else math.exp(sinks[head]))
        for key, weight in weights.items():
            out[head, query] += weight / (total or 1) * v[kv_head, key]
    return out


RANDOM = np.random.default_rng(0)
OPTIONS = {
    "plain": {"causal": False},
    "causal": {"causal": True},
    "window": {"causal": True, "window": 2},
    "scale": {"causal": False, "scale": -0.4},
    "softcap then alibi": {"causal": False, "softcap": 0.5, "alibi": [0.5, 0.25, 0.125, 1.0]},
    "sinks": {"causal": True, "sinks": [0.0, 1.0, -2.0, 3.0]},
    "bool mask": {"causal": True, "mask": RANDOM.random((5, 7)) > 0.6},
    "softcap then mask": {
        "causal": False,
        "softcap": 1.0,
        "mask": RANDOM.standard_normal((5, 7), np.float32),
    },
}


@pytest.mark.parametrize("keys", [7, 3])
@pytest.mark.parametrize("name", OPTIONS)
def test_it_is_the_definition(name, keys):
    normal = np.random.default_rng(1).standard_normal
    q, k, v = normal((4, 5, 6)), normal((2, keys, 6)), normal((2, keys, 3))
    options = dict(OPTIONS[name])
    mask = options.pop("mask", None)
    spec = checks.spec(4, 2, 6, 3, kv="float32", output_scale=4, **options)
    spec = spec if mask is None else replace(spec, mask=mask[None, None])
    result = reference.attention(q[None], k[None], v[None], spec)[0]
    np.testing.assert_allclose(result, by_loops(q, k, v, mask=mask, **options) / 4, atol=1e-12)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_multiplies_pairs_as_complex_numbers(interleaved):
    x, positions = np.random.default_rng(0).standard_normal((3, 2, 10)), np.array([0, 5, 100_000])
    turned = Rope.from_theta(8, 500.0, interleaved=interleaved).at(positions).apply(x)
    real, imaginary = ([0, 2, 4, 6], [1, 3, 5, 7]) if interleaved else ([0, 1, 2, 3], [4, 5, 6, 7])
    phase = np.exp(1j * positions[:, None, None] / 500 ** (np.arange(0, 8, 2) / 8))
    expected = (x[..., real] + 1j * x[..., imaginary]) * phase
    np.testing.assert_allclose(turned[..., real] + 1j * turned[..., imaginary], expected, atol=1e-6)
    np.testing.assert_array_equal(turned[..., 8:], x[..., 8:])
