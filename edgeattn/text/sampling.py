"""From logits to a token: repetition penalty, temperature, top-k, then top-p, as transformers orders them.

Sorting a vocabulary, or just taking its exponentials, costs as much as a small model's attention. Rejection
sampling gives the exact distribution with no sort, and mostly from the few tokens that are near the best.
"""

import math

import numpy as np

from edgeattn.errors import Error
from edgeattn.op import Array
from edgeattn.text.options import Settings

_NEAR = -13.0  # a token's weight is exp(exponent), and the best one's exponent is 0
_LEAST_EXPONENT = -60.0  # far below any chance of being drawn, and above the slow subnormal numbers
_LEAST_TEMPERATURE = 1e-6
_BLOCK = 128


class Sampler:
    def __init__(self, settings: Settings, prompt: Array) -> None:
        self._settings = settings
        self._temperature = min(settings.temperature, 1e30)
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
        top_p, is_near = self._settings.top_p, logits >= best + _NEAR * self._temperature
        near = is_near.nonzero()[0] if np.count_nonzero(is_near) < len(logits) // 3 else None
        weights = self._weights(logits if near is None else logits.take(near), best)
        far = 0 if near is None else len(logits) * math.exp(_NEAR)  # no less than the other tokens weigh
        totals = _running_totals(weights)
        # A token is within top-p if the likelier ones weigh less than some number between these two.
        least, most = top_p * totals[-1], top_p * (totals[-1] + far)

        while True:
            point = (1 - self._random.random()) * (totals[-1] + far)
            if point > totals[-1]:
                token = int(self._random.integers(len(logits)))
                chance = math.exp((float(logits[token]) - best) / self._temperature - _NEAR)
                drawn = not is_near[token] and self._random.random() < chance
                if drawn and (top_p == 1 or self._within_top_p(logits, best, token)):
                    return token
                continue
            index = self._draw(weights, int(totals.searchsorted(point)))
            token = index if near is None else int(near[index])
            if top_p == 1 or weights[index] == 1:
                return token
            likelier = weights * (weights > weights[index])
            above = _running_totals(likelier)
            if above[-1] < least or (above[-1] < most and self._within_top_p(logits, best, token)):
                return token
            weights, totals, far = likelier, above, 0

    def _within_top_p(self, logits: Array, best: float, token: int) -> bool:
        weights = self._weights(logits, best)
        return bool((weights * (weights > weights[token])).sum() < self._settings.top_p * weights.sum())

    def _weights(self, logits: Array, best: float) -> Array:
        """Padded with zeros to whole blocks."""
        weights = np.empty(-(-len(logits) // _BLOCK) * _BLOCK, np.float32)
        weights[len(logits) :] = 0
        used = np.subtract(logits, best, out=weights[: len(logits)])
        used.clip(_LEAST_EXPONENT * self._temperature, 0, out=used)
        used *= 1 / self._temperature
        np.exp(used, out=used)
        return weights

    def _draw(self, weights: Array, block: int) -> int:
        totals = np.add.accumulate(weights[block * _BLOCK : (block + 1) * _BLOCK].astype(np.float64))
        return block * _BLOCK + int(totals.searchsorted((1 - self._random.random()) * totals[-1]))


def _running_totals(weights: Array) -> Array:
    """Block by block, because a running total of every weight is slow."""
    return np.add.accumulate(np.einsum("ij->i", weights.reshape(-1, _BLOCK)).astype(np.float64))


def _top_k(logits: Array, k: int) -> Array:
    """The k likeliest tokens, and any that tie with the last."""
    # The k-th largest of some groups' maxima cannot pass the k-th largest of all, and leaves few above it.
    groups = min(max(4 * k, 1024), len(logits))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    candidates: Array = (logits >= np.partition(maxima, -k)[-k]).nonzero()[0]
    values = logits.take(candidates)
    return candidates.compress(values >= np.partition(values, -k)[-k])
