"""One answer as it is written: its tokens, the text that may be shown so far, and why it ended."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from edgeattn.op import Array
from edgeattn.text.history import joined
from edgeattn.text.options import Settings
from edgeattn.text.sampling import Sampler
from edgeattn.text.stops import StopStrings
from edgeattn.text.tokenizer import Detokenizer

Finish: TypeAlias = Literal["stop", "max_tokens", "context"]

_ROOM = 256


@dataclass
class Stats:
    prompt_tokens: int = 0
    prefilled_tokens: int = 0
    """Those of the prompt that were not in the cache already."""
    dropped_tokens: int = 0
    """Those that a slide had taken out of the model's view when the last token was drawn."""
    prefill_seconds: float = 0.0
    answer_tokens: int = 0
    decode_steps: int = 0
    decode_seconds: float = 0.0
    finish: Finish | None = None
    """None while the answer goes on, or if it was cut off."""

    @property
    def prefill_rate(self) -> float | None:
        return self.prefilled_tokens / self.prefill_seconds if self.prefill_seconds else None

    @property
    def decode_rate(self) -> float | None:
        return self.decode_steps / self.decode_seconds if self.decode_seconds else None


class Answer:
    def __init__(self, prompt: Array, settings: Settings, detokenizer: Detokenizer, room: int | None) -> None:
        """`room` is how many tokens the model's context has left."""
        self.tokens = prompt
        """The prompt, and all that was drawn since."""
        self._store = prompt
        """`tokens`, and room for more."""
        self.text = ""
        self.stats = Stats(prompt_tokens=len(prompt))
        self._settings, self._detokenizer, self._room = settings, detokenizer, room
        self._sample = Sampler(settings, prompt)
        self._stops = StopStrings(settings.stop) if settings.stop else None
        self._ends = [(0, len(prompt))]
        """Where characters and tokens end together."""

    def add(self, logits: Array) -> str:
        """Draw the next token. Returns the text that can now be shown."""
        token, stats = self._sample(logits), self.stats
        if token in self._settings.stop_tokens:
            stats.finish = "stop"
            return self._show(self._ended(self._detokenizer.rest()), token)
        count = len(self.tokens)
        if count == len(self._store):
            self._store = joined(self._store, [0] * _ROOM)
        self._store[count] = token
        self.tokens = self._store[: count + 1]
        stats.answer_tokens += 1
        piece = self._ended(self._detokenizer.add(token))
        if stats.answer_tokens in (self._settings.max_tokens, self._room):
            stats.finish = "max_tokens" if stats.answer_tokens == self._settings.max_tokens else "context"
            piece += self._detokenizer.rest().rstrip("\ufffd")
        return self._show(piece, token)

    def shown(self, text: str) -> tuple[Array, str]:
        """For what `text` once was: the prompt and it as tokens, and any end that is only part of a token."""
        characters, tokens = next(end for end in reversed(self._ends) if end[0] <= len(text))
        return self.tokens[:tokens], text[characters:]

    def timed(self, since: float, computed: int) -> None:
        """Count the step that began at `since`, in which the model computed that many tokens."""
        stats, seconds = self.stats, time.perf_counter() - since
        if stats.prefill_seconds:
            stats.decode_steps += 1
            stats.decode_seconds += seconds
        else:
            stats.prefilled_tokens, stats.prefill_seconds = computed, seconds

    def _ended(self, piece: str) -> str:
        if piece:
            self._ends.append((self._ends[-1][0] + len(piece), len(self.tokens)))
        return piece

    def _show(self, piece: str, token: int) -> str:
        if self._stops is not None:
            special = self._detokenizer.hidden.get(token, "")
            piece = self._stops.add(piece, special, last=self.stats.finish is not None)
            if self._stops.found:
                self.stats.finish = "stop"
        self.text += piece
        return piece


class Stream(Iterator[str]):
    """An answer, piece by piece. The model works only while it is read."""

    def __init__(self, pieces: Generator[str, None, None], answer: Answer) -> None:
        self._pieces, self._answer = pieces, answer

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    @property
    def text(self) -> str:
        """All of the pieces so far."""
        return self._answer.text

    @property
    def tokens(self) -> list[int]:
        """Those drawn so far, without a stop token."""
        tokens: list[int] = self._answer.tokens[self.stats.prompt_tokens :].tolist()
        return tokens

    @property
    def stats(self) -> Stats:
        return self._answer.stats
