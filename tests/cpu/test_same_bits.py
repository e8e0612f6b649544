"""A query's output has the same bits, whatever shares its step and however its cache came to be."""

from dataclasses import dataclass

import numpy as np
import pytest

import edgeattn

pytestmark = pytest.mark.native

# The tokens before the prompt, which so crosses the first page's end, a block's, or a longer segment's.
PASTS = (0, 0, 200, 1000, 4050, 4580, 9180)


@dataclass
class Projections:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray

    def __len__(self):
        return len(self.q)

    def __getitem__(self, part):
        return Projections(self.q[part], self.k[part], self.v[part])


class RandomLayer:
    """An attention layer of random shape and options, with a past and a prompt."""

    def __init__(self, seed, kv):
        self.rng = rng = np.random.default_rng(seed)
        self.past = PASTS[seed % len(PASTS)]
        kv_heads, head_dim = self.pick(1, 1, 2), self.pick(7, 16, 26, 64, 80)
        self.heads = kv_heads * self.pick(1, 2, 3, 4, 7, 8)
        window = self.pick(None, None, None, 5, 300, 4200)
        self.settings = {
            "kv": kv,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "value_dim": self.pick(head_dim, 5, 72),
            "chunk": self.pick(16, 32, 64),
            "rope": self.pick(
                None, *(edgeattn.Rope.from_theta(head_dim & -2, interleaved=each) for each in (False, True))
            ),
        }
        self.options = {
            "window": window,
            "softcap": self.pick(None, None, 3.0),
            "sinks": self.pick(None, rng.standard_normal(self.heads)),
            "alibi": self.pick(None, None, rng.uniform(-0.002, 0.02, self.heads)),
        }
        self.tokens = self.draw(self.past + rng.integers(60, 110))
        self.mask = self._draw_mask()
        # The prompt's last token must not reach the earlier ones, even times a weight of 0.
        self.tokens.k[-1], self.tokens.v[-1] = self.pick(1, np.nan), self.pick(np.inf, np.nan)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def draw(self, count):
        kv_heads, dim, value_dim = (self.settings[name] for name in ("kv_heads", "head_dim", "value_dim"))
        shapes = (self.heads, dim), (kv_heads, dim), (kv_heads, value_dim)
        return Projections(*(self.rng.standard_normal((count, *shape), np.float32) for shape in shapes))

    def _draw_mask(self):
        """(heads or 1, the prompt's queries, keys), which hides a run of keys from each row, and more."""
        shape = self.heads if self.past in (200, 1000) else 1, len(self.tokens) - self.past, len(self.tokens)
        kind = self.pick(None, None, "bool", "additive")
        if kind is None:
            return None
        noise = self.rng.random(shape, np.float32)
        first = self.rng.integers(-300, shape[2], (*shape[:2], 1))
        keys = np.arange(shape[2])
        allowed = (noise < 0.7) & ((keys < first) | (keys > first + 600))
        return allowed if kind == "bool" else np.where(allowed, noise, -np.inf)

    def manager(self, threads, drops_pages=False):
        window = self.options["window"] if drops_pages else None
        return edgeattn.CacheManager(
            layers=1, backend="cpu", threads=threads, windows=window, **self.settings
        )

    def fill(self, manager, cache, tokens):
        """Append them, with as little attention as can be."""
        with manager.step([(cache, len(tokens))]) as step:
            step.attend(0, tokens.k, tokens.k, tokens.v, window=1)
        return cache

    def attend(self, manager, cache, count, others=()):
        """The outputs of the prompt's next `count` tokens, in a batch with other (cache, tokens)."""
        start, place = len(cache), self.rng.integers(len(others) + 1)
        batch = [*others[:place], (cache, self.tokens[start : start + count]), *others[place:]]
        mask = None
        if self.mask is not None:
            queries, keys = max(len(new) for _, new in batch), max(len(old) + len(new) for old, new in batch)
            mask = np.ones((len(batch), len(self.mask), queries, keys), self.mask.dtype)
            mask[place, :, :count, : start + count] = self.mask[:, start - self.past :][
                :, :count, : start + count
            ]
        q, k, v = (np.concatenate([getattr(new, name) for _, new in batch]) for name in "qkv")
        with manager.step([(each, len(new)) for each, new in batch]) as step:
            out = step.attend(0, q, k, v, mask=mask, **self.options)
        return out[sum(len(new) for _, new in others[:place]) :][:count]


def read_whole(layer):
    with layer.manager(threads=1) as manager:
        cache = layer.fill(manager, manager.new(), layer.tokens[: layer.past])
        return layer.attend(manager, cache, len(layer.tokens) - layer.past)


def read_eventfully(layer, path):
    """In slices, on threads and in company, with forks, truncations and reloads in between."""
    drops_pages, outputs = layer.pick(False, True), []
    with layer.manager(layer.pick(1, 2, 3, 5), drops_pages) as manager:
        cache, stranger = manager.new(), layer.fill(manager, manager.new(), layer.draw(layer.pick(3, 700)))
        for part in np.split(np.arange(layer.past), [layer.rng.integers(layer.past + 1)]):
            layer.fill(manager, cache, layer.tokens[part])
        while left := len(layer.tokens) - len(cache):
            others, event = [], layer.pick("none", "none", "batch", "fork", "truncate", "reload")
            if event == "batch":
                others = [(each, layer.draw(layer.pick(0, 1, 1, 30))) for each in (stranger, manager.new())]
            elif event == "fork":
                others = [(cache.fork(), layer.draw(layer.pick(1, 3)))]
            elif event == "truncate":
                length, junk = len(cache), layer.draw(1 if drops_pages else 20)
                junk.k[:], junk.v[:] = layer.pick(np.nan, 1e4), layer.pick(np.nan, np.inf)
                layer.fill(manager, cache, junk).truncate(length)
            elif event == "reload":
                cache.save(path)
                cache = manager.load(path)
            outputs.append(layer.attend(manager, cache, min(left, layer.pick(1, 1, 1, 2, 5, 13, 40)), others))
    return np.concatenate(outputs)


def bits(x):
    return np.where(np.isnan(x), np.float32("nan"), x).view(np.uint32)


def assert_same_bits(seeds, kv, path):
    for seed in seeds:
        layer = RandomLayer(seed, kv)
        expected = read_whole(layer)
        assert np.isfinite(expected[:-1]).all() and expected[:-1].any(), f"seed {seed}"
        np.testing.assert_array_equal(bits(read_eventfully(layer, path)), bits(expected), f"seed {seed}")


@pytest.mark.parametrize("kv", ["int8", "float16", "float32"])
def test_a_prompt_gives_the_same_bits_however_it_is_read(isa, kv, tmp_path):
    assert_same_bits(range(6), kv, tmp_path / "cache")


@pytest.mark.parametrize("seed", [3, 4])
def test_aged_pages_give_the_same_bits_to_one_query_as_to_many_on_any_threads(isa, seed):
    layer = RandomLayer(seed, "int4")
    layer.settings["chunk"], layer.options["window"] = 64, None
    count = -layer.past % 64  # no page ages before their end

    def read(size, threads):
        with layer.manager(threads) as manager:
            cache = layer.fill(manager, manager.new(), layer.tokens[: layer.past])
            return np.concatenate([layer.attend(manager, cache, size) for _ in range(count // size)])

    np.testing.assert_array_equal(bits(read(1, threads=3)), bits(read(count, threads=1)))


@pytest.mark.slow
@pytest.mark.parametrize("kv", ["int8", "float16", "float32"])
def test_many_more_prompts_give_the_same_bits(isa, kv, tmp_path):
    assert_same_bits(range(6, 150), kv, tmp_path / "cache")
