"""From logits to a token: repetition penalty, temperature, top-k, then top-p, as transformers orders them.

Nothing here sorts, because sorting a vocabulary takes longer than a small model's whole attention.
"""

import math

import numpy as np

from edgeattn.errors import Error
from edgeattn.op import Array
from edgeattn.text.options import Settings

_BLOCK = 256
_LEAST_EXPONENT = -60.0  # far below any chance of being drawn, and above the slow subnormal numbers
_LEAST_TEMPERATURE = 1e-6


class Sampler:
    def __init__(self, settings: Settings, prompt: Array) -> None:
        self._settings = settings
        self._greedy = settings.temperature < _LEAST_TEMPERATURE or settings.top_k == 1
        if not self._greedy:
            self._random = np.random.default_rng(settings.seed)
        self._seen = None if settings.repetition_penalty == 1 else np.unique(prompt).astype(np.intp)

    def __call__(self, logits: Array) -> int:
        """float32 (vocab,), which it leaves as they are."""
        if self._seen is not None:
            logits, seen, penalty = logits.copy(), logits[self._seen], self._settings.repetition_penalty
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        token = int(logits.argmax())
        if not math.isfinite(best := float(logits[token])):
            raise Error(
                f"the model's logits hold {best}: check its weights, or try float32 weights and cache"
            )
        if not self._greedy:
            if 0 < self._settings.top_k < len(logits):
                candidates = _top_k(logits, self._settings.top_k)
                token = int(candidates[self._sample(logits[candidates], best)])
            else:
                token = self._sample(logits, best)
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def _sample(self, logits: Array, best: float) -> int:
        """Draw from all, and again from the likelier ones for as long as the draw lies outside top-p."""
        weights = np.empty(-(-len(logits) // _BLOCK) * _BLOCK, np.float32)
        used = weights[: len(logits)]
        weights[len(logits) :] = 0
        np.subtract(logits, best, out=used)
        used.clip(_LEAST_EXPONENT * min(self._settings.temperature, 1e30), 0, out=used)
        used *= 1 / self._settings.temperature
        np.exp(used, out=used)

        blocks = weights.reshape(-1, _BLOCK)
        totals = _running_totals(blocks)
        nucleus = self._settings.top_p * totals[-1]
        while True:
            block = self._draw(totals)
            token = block * _BLOCK + self._draw(blocks[block].cumsum(dtype=np.float64))
            if totals[-1] - weights[token] <= nucleus or weights[token] == 1:
                return token
            weights *= weights > weights[token]
            totals = _running_totals(blocks)
            if totals[-1] < nucleus:
                return token

    def _draw(self, totals: Array) -> int:
        return int(totals.searchsorted((1 - self._random.random()) * totals[-1]))


def _running_totals(blocks: Array) -> Array:
    totals: Array = np.einsum("ij->i", blocks).cumsum(dtype=np.float64)
    return totals


def _top_k(logits: Array, k: int) -> Array:
    """The k likeliest tokens, and any that tie with the last."""
    # The k-th largest of some groups' maxima cannot pass the k-th largest of all, and leaves few above it.
    groups = min(max(4 * k, 1024), len(logits))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    candidates = np.flatnonzero(logits >= np.partition(maxima, -k)[-k])
    values = logits[candidates]
    return candidates.compress(values >= np.partition(values, -k)[-k])
