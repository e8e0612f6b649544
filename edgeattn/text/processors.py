"""What changes the logits before a token is drawn, in transformers' order: biases, penalties, then bans."""

from collections import defaultdict

import numpy as np

from edgeattn.op import Array
from edgeattn.text.options import Settings


class LogitsProcessor:
    """For one answer. It must be told of each token that is drawn."""

    def __init__(self, settings: Settings, prompt: Array) -> None:
        self._settings, self._prompt_length = settings, len(prompt)
        self._tokens: list[int] = prompt.tolist()
        self._seen = np.unique(prompt).astype(np.intp)
        self._suppressed = np.array(settings.suppress_tokens, np.intp)
        self._least_length = max(settings.min_length, len(prompt) + settings.min_new_tokens)
        self._shifts: dict[int, float] = defaultdict(float, settings.logit_bias)
        """The caller's biases, less the penalties for what the answer has used."""
        self._drawn: set[int] = set()

        self._biases: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        """For each start of a biased sequence, the tokens that end one."""
        for tokens, bias in settings.biases:
            self._biases[tokens[:-1]][tokens[-1]] = bias
        self._start_lengths = sorted({len(start) for start in self._biases})

        self._ngrams: dict[tuple[int, ...], set[int]] = defaultdict(set)
        """For each start of an n-gram so far, the tokens that have ended one."""
        if size := settings.no_repeat_ngram_size:
            for end in range(size - 1, len(prompt)):
                self._ngrams[tuple(self._tokens[end - size + 1 : end])].add(self._tokens[end])

    @staticmethod
    def is_needed(settings: Settings) -> bool:
        return bool(
            settings.repetition_penalty != 1
            or settings.presence_penalty
            or settings.frequency_penalty
            or settings.logit_bias
            or settings.biases
            or settings.no_repeat_ngram_size
            or settings.min_length
            or settings.min_new_tokens
            or settings.suppress_tokens
            or settings.begin_suppress_tokens
        )

    def __call__(self, logits: Array) -> Array:
        """A changed copy of float32 (vocab,)."""
        settings, logits = self._settings, logits.copy()
        for length in self._start_lengths:
            if length <= len(self._tokens) and (biases := self._biases.get(self._last(length))):
                logits[list(biases)] += np.array(list(biases.values()), np.float32)
        if (penalty := settings.repetition_penalty) != 1:
            seen = logits[self._seen]
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        if shifts := self._shifts:
            logits[np.fromiter(shifts, np.intp)] += np.fromiter(shifts.values(), np.float32)
        if banned := self._banned(len(logits)):
            logits[banned] = -np.inf
        if settings.suppress_tokens:
            logits[self._suppressed] = -np.inf
        return logits

    def add(self, token: int) -> None:
        if 0 < (size := self._settings.no_repeat_ngram_size) <= len(self._tokens) + 1:
            self._ngrams[self._last(size - 1)].add(token)
        if self._settings.repetition_penalty != 1 and token not in self._seen:
            self._seen = np.append(self._seen, token)
        if self._settings.presence_penalty or self._settings.frequency_penalty:
            presence = self._settings.presence_penalty * (token not in self._drawn)
            self._shifts[token] -= presence + self._settings.frequency_penalty
            self._drawn.add(token)
        self._tokens.append(token)

    def _banned(self, vocab_size: int) -> list[int]:
        """The tokens that may not come just now."""
        settings, length = self._settings, len(self._tokens)
        banned: list[int] = []
        if self._ngrams:
            banned += self._ngrams.get(self._last(settings.no_repeat_ngram_size - 1), ())
        if length < self._least_length:
            banned += (token for token in settings.stop_tokens if 0 <= token < vocab_size)
        if length == self._prompt_length:
            banned += settings.begin_suppress_tokens
        return banned

    def _last(self, count: int) -> tuple[int, ...]:
        return tuple(self._tokens[len(self._tokens) - count :])
