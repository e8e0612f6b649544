"""Small caches with known contents."""

import numpy as np

import edgeattn

LAYERS, HEADS, DIM = 2, 2, 16


def manager(**options):
    return edgeattn.CacheManager(
        **{"layers": LAYERS, "kv_heads": HEADS, "head_dim": DIM, "backend": "cpu", **options}
    )


def tokens(count, seed=0):
    """(tokens, layer, q or k or v, heads, dim)."""
    return np.random.default_rng(seed).standard_normal((count, LAYERS, 3, HEADS, DIM), np.float32)


def feed(owner, cache, rows):
    with owner.step([(cache, len(rows))]) as step:
        return np.stack([step.attend(layer, *rows[:, layer].swapaxes(0, 1)) for layer in range(LAYERS)])


def filled(owner, rows):
    feed(owner, cache := owner.new(), rows)
    return cache


def contents(cache):
    return np.concatenate([x for layer in range(LAYERS) for x in cache.read(layer)])
