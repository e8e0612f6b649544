"""How a manager that knows no model finds a sequence's smoothing factors: from its opening tokens.

A *sample* is a token that has queries and differs from the samples before it. Until a layer has seen 16,
it holds its tokens in float beside its pages, padding left out. Then the factors are fixed, and the held
tokens are appended again with them. So the pages come out the same however the prompt was cut into steps.
A query within the opening has no factors to rely on, and is answered from the floats if int8 would spoil it.

Keys may come with no queries, as those of a float cache file do. Once 256 are held, they give factors for
the time being, and only samples are added. Tokens that were not held are rounded a second time at the end.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from edgeattn.cache.draft import Draft
from edgeattn.cache.group import Smoothing
from edgeattn.cache.repack import repack
from edgeattn.cache.state import CacheLayer
from edgeattn.op import Array, AttentionSpec, reference
from edgeattn.op.smoothing import find_factors
from edgeattn.plugin import PageLayout, SequencePlan, StepPlan, records, smoothing

SAMPLES = 16
MOST_HELD = 256  # and then the samples that are still missing
_BLOCK = 64  # tokens that are searched for samples at a time
_PAGE = 64  # positions over which the samples are spread, for a key's offset to turn as it does in a page
_TOLERABLE = 0.02  # a score's error; twice that of normally distributed queries and keys


def token_type(layout: PageLayout) -> np.dtype[Any]:
    """Of a held token. `key` is before RoPE. `queries` is the RMS over each group, or 0 for no sample."""
    keys, values = (layout.kv_heads, layout.head_dim), (layout.kv_heads, layout.value_dim)
    return np.dtype(
        [("position", "<i4"), ("queries", "<f4", keys), ("key", "<f4", keys), ("value", "<f4", values)]
    )


class Opening:
    """One sequence in one layer of a step. Making it adds the step's tokens, and may change the factors."""

    def __init__(
        self, draft: Draft, index: int, layer: CacheLayer, spec: AttentionSpec, q: Array, k: Array, v: Array
    ) -> None:
        self._draft, self._index, self._layer, self._spec, self._q = draft, index, layer, spec, q
        self._past, self._length = draft.before[index].length, draft.tables[index].length
        self._mask = spec.mask_of(index, len(q), self._length)
        hidden = None if self._mask is None else records.padding(self._mask, 1)
        self._padding = np.zeros(self._length, bool) if hidden is None else hidden[0]

        before = draft.before[index].smoothing
        earlier, self._old = before.openings[layer.number], before.factors.get(layer.number)
        with np.errstate(all="ignore"):
            self._held = held = self._with_new_tokens(earlier, k, v)
        samples, self._new = held[_is_sample(held)], self._old
        if len(samples) == SAMPLES:
            self._new = _factors(samples["queries"], samples["key"], layer)
        elif self._old is None and len(earlier) < MOST_HELD <= len(held):
            self._new = factors_of_keys(held[:MOST_HELD], layer)

        own = (self._new, None if len(samples) == SAMPLES else held)
        fields = (
            each | {layer.number: x}
            for each, x in zip(map(dict, draft.tables[index].smoothing), own, strict=True)
        )
        draft.tables[index] = draft.tables[index]._replace(smoothing=Smoothing.of(*fields))
        self.rewrites = len(draft.before[index].pages) > 0 and self._new is not self._old
        """Whether the earlier tokens need `append_again`."""

    def append_again(self) -> None:
        """Through the backend, so that the bytes are those that one long step would have given."""
        group, number, table = self._draft.group, self._layer.number, self._draft.tables[self._index]
        size, held = group.layout.page_size, self._held
        held = held[(held["position"] >= table.start) & (held["position"] < self._past)]
        pages = table.pages[: len(self._draft.before[self._index].pages)]
        old = group.pool.read(number, pages)

        skipped = (held["position"].min(initial=self._past) - table.start) // size
        if skipped:
            whole = repack(
                old[:skipped], np.arange(skipped * size), group.layout, factors=(self._old, self._new)
            )
            group.pool.write(number, pages[:skipped], whole)
        positions = np.arange(table.start + skipped * size, self._past)
        k, v = records.decode(old[skipped:])
        at = held["position"] - table.start - skipped * size
        with np.errstate(all="ignore"):
            k = k if self._old is None else k * self._old
        k[at], v[at] = held["key"], held["value"]
        angles = np.zeros_like(positions)  # a key from a page has been turned already
        angles[at] = held["position"]
        visible = ~self._padding[: self._past]
        visible[held["position"]] = True

        # In pieces no longer than the step, so that they need no more scratch than it does.
        spec = replace(self._spec, smoothing=smoothing.by_sequence([self._new]))
        piece = max(self._length - self._past, 1)
        for first in range(0, len(positions), piece):
            rows = slice(first, min(first + piece, len(positions)))
            count, end = rows.stop - first, int(positions[rows.stop - 1]) + 1
            mask = None if visible.all() else visible[None, None, None, :end]
            own = replace(spec, mask=mask, rotation=self._layer.rotation(angles[rows]))
            plan = StepPlan(
                (SequencePlan(count, count, end, table.start, pages[: (end - 1 - table.start) // size + 1]),)
            )
            q = np.zeros((count, spec.heads, spec.head_dim), np.float32)
            smoothing.attend(group.pool, plan, number, own, q, k[rows], v[rows])

    def mend(self, out: Array) -> None:
        """Answer in float the queries that see only held tokens, where int8 would be far off."""
        spec, held, places = self._spec, self._held, self._held["position"]
        if not len(held) or not len(out):
            return
        positions = np.arange(self._length - len(out), self._length)
        absent = ~self._padding
        absent[places] = False
        first_absent = absent.argmax() if absent.any() else self._length
        reach = positions if spec.causal else np.full(len(out), self._length - 1)
        (rows,) = np.nonzero((reach >= places[0]) & (reach < first_absent))
        if not len(rows):
            return
        with np.errstate(all="ignore"):
            q, k = self._layer.turned(self._q[rows], positions[rows]), self._layer.turned(held["key"], places)
            last_seen = np.searchsorted(places, reach[rows], "right") - 1
            key_step, key_norm = np.fmax.accumulate(_step_and_norm(k), axis=1)[:, last_seen]
            query_step, query_norm = _step_and_norm(q)
            spoiled = np.hypot(key_step * query_norm, query_step * key_norm) * abs(spec.scale) > _TOLERABLE
        spoiled &= np.logical_and.accumulate(np.isfinite(held["value"]).all(axis=(1, 2)))[last_seen]
        if spoiled.any():
            rows = rows[spoiled]
            mask = None if self._mask is None else self._mask[:, rows[:, None], places]
            bias = spec.bias(mask, positions[rows], places)[None]
            q, k, v = (x.swapaxes(0, 1)[None] for x in (q[spoiled], k, np.nan_to_num(held["value"])))
            plain = replace(spec, mask=bias, causal=False, window=None, alibi=None)
            out[rows] = reference.attention(q, k, v, plain)[0].swapaxes(0, 1)

    def _with_new_tokens(self, held: Array, k: Array, v: Array) -> Array:
        spec, (real,) = self._spec, np.nonzero(~self._padding[self._past :])
        for first in range(0, len(real), _BLOCK):
            rows, samples = real[first : first + _BLOCK], held[_is_sample(held)]
            new = np.zeros(len(rows), held.dtype)
            new["position"], new["key"], new["value"] = self._past + rows, k[rows], v[rows]
            asking = rows[rows < len(self._q)]
            groups = self._q[asking].reshape(len(asking), spec.kv_heads, spec.group, spec.head_dim)
            rms = np.sqrt(np.square(groups).mean(axis=2))
            (usable,) = np.nonzero(_is_sane(rms) & _is_sane(k[asking]))
            picked = usable[_distinct(new["value"][usable], samples["value"], SAMPLES - len(samples))]
            new["queries"][picked] = rms[picked]
            new = new[: picked[-1] + 1] if (done := len(samples) + len(picked) == SAMPLES) else new
            held = np.concatenate(
                [held, new[_is_sample(new) | (len(held) + np.arange(len(new)) < MOST_HELD)]]
            )
            if done:
                break
        return held


def without_queries(k: Array, v: Array, positions: Array, layer: CacheLayer, layout: PageLayout) -> Array:
    """Held tokens, from keys as pages have them: after RoPE."""
    held = np.zeros(len(k), token_type(layout))
    held["position"], held["key"], held["value"] = positions, layer.turned(k, -positions), v
    return held


def factors_of_keys(held: Array, layer: CacheLayer) -> Array | None:
    """For the time being, if enough of these tokens differ."""
    with np.errstate(all="ignore"):
        held = held[_is_sane(held["key"])]
        picked = _distinct(held["value"], held["value"][:0], _PAGE)
    return _factors(None, held["key"][picked], layer) if len(picked) >= SAMPLES else None


def _factors(queries: Array | None, keys: Array, layer: CacheLayer) -> Array | None:
    turned = layer.turned(keys, np.arange(len(keys)) * _PAGE // len(keys))
    return find_factors(queries, turned, layer.rope)


def _distinct(values: Array, known: Array, most: int) -> list[int]:
    """The first tokens that differ from those before. Values tell, because RoPE may have turned the keys."""

    def differ(others: Array) -> Array:
        moved = np.abs(values[:, None] - others) > 0.1 * np.abs(others)
        return np.asarray((moved.sum(axis=(2, 3)) > (others != 0).sum(axis=(1, 2)) / 2).all(axis=1))

    fresh = differ(known)
    picked: list[int] = []
    while len(picked) < most and fresh.any():
        picked.append(int(fresh.argmax()))
        fresh &= differ(values[picked[-1:]])
    return picked


def _is_sample(held: Array) -> Array:
    return np.asarray(held["queries"].any(axis=(1, 2)))


def _is_sane(x: Array) -> Array:
    norm2 = np.square(x).sum(axis=(1, 2))
    return np.asarray((norm2 > records.OFFSET_NORM2[0]) & (norm2 < records.OFFSET_NORM2[1]))


def _step_and_norm(x: Array) -> Array:
    """(2, tokens), of each token's worst head: the RMS error of rounding a channel to int8, and the norm."""
    return np.stack([np.abs(x).max(axis=(1, 2)) / (127 * 12**0.5), np.linalg.norm(x, axis=2).max(axis=1)])
