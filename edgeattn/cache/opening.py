"""How a manager that knows no model finds a sequence's smoothing factors: from its opening tokens.

Until a layer has seen 16 tokens that are not padding, it keeps them in float beside its pages:

    (tokens, kv_heads, | the group's queries' RMS, NaN for padding | key before RoPE | value |)

Then the factors are fixed, and if there are any, the opening is appended again with them. So the pages come
out the same however the prompt was cut into steps. A query within the opening has no factors to rely on,
and is answered from the floats if its outliers would spoil it.
"""

from dataclasses import replace

import numpy as np

from edgeattn.cache.draft import Draft
from edgeattn.cache.group import Smoothing
from edgeattn.cache.state import CacheLayer
from edgeattn.op import Array, AttentionSpec, reference
from edgeattn.op.smoothing import find_factors, smoothed
from edgeattn.plugin import PageLayout, SequencePlan, StepPlan, records

SAMPLE_TOKENS = 16
MOST_TOKENS = 256  # with the padding before the sample
_TOLERABLE = 0.02  # a score's error; twice that of normally distributed queries and keys


class Opening:
    """One sequence in one layer of a step. Making it adds the step's tokens, and may fix the factors."""

    def __init__(
        self, draft: Draft, index: int, layer: CacheLayer, spec: AttentionSpec, q: Array, k: Array, v: Array
    ) -> None:
        self._draft, self._index, self._layer, self._spec, self._q = draft, index, layer, spec, q
        self._earlier = draft.before[index].smoothing.openings[layer.number]
        self._length = draft.tables[index].length
        self._tokens = tokens = np.concatenate([self._earlier, self._new_tokens(k, v)])

        factors, openings = map(dict, draft.tables[index].smoothing)
        openings[layer.number] = tokens
        attended_before = factors.pop(layer.number, None) is not None
        if _is_sample(tokens).sum() == SAMPLE_TOKENS or len(tokens) == MOST_TOKENS:
            del openings[layer.number]
            if (found := self._factors()) is not None:
                factors[layer.number] = found
        draft.tables[index] = draft.tables[index]._replace(smoothing=Smoothing(factors, openings))
        if len(self._earlier) and (layer.number in factors or attended_before):
            self._append_again(factors.get(layer.number))

    def mend(self, out: Array) -> None:
        """Answer in float the queries that see only the opening, where int8 would be far off."""
        spec, first, end = self._spec, len(self._earlier), len(self._tokens)
        if not spec.causal and self._length > end:
            return
        sample = _is_sample(self._tokens)[:, None, None]
        with np.errstate(all="ignore"):
            q = self._layer.turned(self._q[: end - first], np.arange(first, end))
            k, v = keys_and_values(self._tokens, spec.head_dim, self._layer)
            worst_so_far = np.maximum.accumulate(_step_and_norm(np.where(sample, k, 0)), axis=1)
            (key_step, key_norm), (query_step, query_norm) = worst_so_far[:, first:], _step_and_norm(q)
            spoiled = np.hypot(key_step * query_norm, query_step * key_norm) * abs(spec.scale) > _TOLERABLE
        if spoiled.any():
            mask = spec.mask_of(self._index, len(q), end)
            q, k, v = (x.swapaxes(0, 1)[None] for x in (q, k, np.where(sample, v, np.nan_to_num(v))))
            exact = reference.attention(q, k, v, replace(spec, mask=None if mask is None else mask[None]))
            out[: end - first][spoiled] = exact[0].swapaxes(0, 1)[spoiled]

    def _new_tokens(self, k: Array, v: Array) -> Array:
        spec, first = self._spec, len(self._earlier)
        k = k[: MOST_TOKENS - first]
        with np.errstate(all="ignore"):
            norm2 = np.square(k).sum(axis=(1, 2))
            usable = (norm2 > records.OFFSET_NORM2[0]) & (norm2 < records.OFFSET_NORM2[1])
            if (mask := spec.mask_of(self._index, len(self._q), self._length)) is not None:
                hidden = records.padding(mask[..., first : first + len(k)], 1)
                usable &= hidden is None or ~hidden[0]
            seen = _is_sample(self._earlier).sum() + usable.cumsum()
            count = min(int(np.searchsorted(seen, SAMPLE_TOKENS)) + 1, len(k))
            groups = self._q[:count].reshape(count, spec.kv_heads, spec.group, spec.head_dim)
            rms = np.nan_to_num(np.sqrt(np.square(groups).mean(axis=2)))
        rms[~usable[:count]] = np.nan
        return np.concatenate([rms, k[:count], v[:count]], axis=2)

    def _factors(self) -> Array | None:
        (positions,) = _is_sample(self._tokens).nonzero()
        rms, k, _ = _parts(self._tokens[positions], self._spec.head_dim)
        return find_factors(rms, self._layer.turned(k, positions), self._layer.rotation(positions))

    def _append_again(self, factors: Array | None) -> None:
        """Through the backend, so that the bytes are those that one long step would have given."""
        draft, index, end = self._draft, self._index, len(self._earlier)
        draft.unshare(index)
        start, pages = draft.tables[index].start, draft.tables[index].pages[: len(draft.before[index].pages)]
        sample = _is_sample(self._earlier)
        spec = replace(
            self._spec,
            mask=None if sample.all() else sample[None, None, None],
            rotation=self._layer.rotation(np.arange(start, end)),
        )
        _, k, v = _parts(self._earlier[start:], spec.head_dim)
        q, k = smoothed(np.zeros((len(k), spec.heads, spec.head_dim), np.float32), k, factors)
        plan = StepPlan((SequencePlan(len(k), len(k), end, start, pages),))
        draft.group.pool.attend(plan, self._layer.number, spec, q, k, v)


def no_tokens(layout: PageLayout) -> Array:
    return np.empty((0, layout.kv_heads, 2 * layout.head_dim + layout.value_dim), np.float32)


def from_keys(k: Array, v: Array, layer: CacheLayer) -> Array:
    """The opening of a sequence whose queries are gone. The keys are as the pages hold them, after RoPE."""
    return np.concatenate([np.zeros_like(k), layer.turned(k, -np.arange(len(k))), v], axis=2)


def keys_and_values(opening: Array, head_dim: int, layer: CacheLayer) -> tuple[Array, Array]:
    """The keys after RoPE."""
    _, k, v = _parts(opening, head_dim)
    return layer.turned(k, np.arange(len(k))), v


def _parts(opening: Array, head_dim: int) -> list[Array]:
    return np.split(opening, [head_dim, 2 * head_dim], axis=2)


def _is_sample(opening: Array) -> Array:
    return np.asarray(~np.isnan(opening[:, 0, 0]))


def _step_and_norm(x: Array) -> Array:
    """(2, tokens), of each token's worst head: a channel's RMS error in int8, and the norm."""
    return np.stack([np.abs(x).max(axis=(1, 2)) / (127 * 12**0.5), np.linalg.norm(x, axis=2).max(axis=1)])
