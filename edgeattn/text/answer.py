"""One answer as it is written: its tokens, what may be shown so far, and why it ended."""

import copy
import time
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, NamedTuple, TypeAlias

from edgeattn.decode.drafter import Drafter
from edgeattn.op import Array
from edgeattn.text.guide import Guide
from edgeattn.text.history import joined
from edgeattn.text.logprobs import Logprob, logprob
from edgeattn.text.options import Settings
from edgeattn.text.parsing import AnswerParser, Delta
from edgeattn.text.sampling import Sampler
from edgeattn.text.stops import StopStrings
from edgeattn.text.syntax import Syntax
from edgeattn.text.tokenizer import Detokenizer
from edgeattn.text.tools.described import ToolCall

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
    """One for each token that was drawn after the first, whether or not it came from a draft."""
    decode_seconds: float = 0.0
    drafted_tokens: int = 0
    """The guesses that the model checked."""
    accepted_tokens: int = 0
    """Those that were right. Each saved a step of the model."""
    finish: Finish | None = None
    """None while the answer goes on, or if it was cut off."""

    @property
    def prefill_rate(self) -> float | None:
        return self.prefilled_tokens / self.prefill_seconds if self.prefill_seconds else None

    @property
    def decode_rate(self) -> float | None:
        return self.decode_steps / self.decode_seconds if self.decode_seconds else None


class AnswerSoFar(NamedTuple):
    written: str = ""
    """All of it in the model's own words, with the markers."""
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        calls = [each.as_json() for each in self.tool_calls]
        others = {"reasoning_content": self.reasoning, "tool_calls": copy.deepcopy(calls)}
        return {"role": "assistant", "content": self.text} | {key: x for key, x in others.items() if x}


class Answer:
    def __init__(
        self,
        prompt: Array,
        settings: Settings,
        detokenizer: Detokenizer,
        room: int | None,
        syntax: Syntax | None = None,
        guide: Guide | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        """`room` is how many tokens the model's context has left."""
        self.tokens = prompt
        """The prompt, and all that was drawn since."""
        self.settled = len(prompt) - 1
        """How many of the prompt's tokens a retry and the next turn can both start from."""
        self._store = prompt
        """`tokens`, and room for more."""
        self.so_far = AnswerSoFar()
        self.logprobs: list[Logprob] = []
        self.stats = Stats(prompt_tokens=len(prompt))
        self._settings, self._detokenizer, self._room, self._guide = settings, detokenizer, room, guide
        self._drafter = drafter
        self._sample = Sampler(settings, prompt, guide)
        self._stops = StopStrings(settings.stop) if settings.stop else None
        self._parser = AnswerParser(syntax) if syntax and (syntax.reasoning or syntax.tools) else None
        self._markers = {detokenizer.tokenizer.added[x]: x for x in syntax.markers} if syntax else {}
        self._ends = [(0, len(prompt))]
        """Where characters and tokens end together."""

    def add(self, logits: Array) -> Delta | None:
        """Draw the next token. Returns what can now be shown, if anything."""
        token, stats, alternatives = self._sample(logits), self.stats, self._settings.logprobs
        if token in self._settings.stop_tokens:
            stats.finish = "stop"
            return self._show(self._ended(self._detokenizer.rest()), token, ())
        count = len(self.tokens)
        if count == len(self._store):
            self._store = joined(self._store, [0] * _ROOM)
        self._store[count] = token
        self.tokens = self._store[: count + 1]
        stats.answer_tokens += 1
        if self._drafter:
            self._drafter.add(token)
        piece = self._ended(self._detokenizer.add(token))
        if self._parser and (marker := self._markers.get(token)) and piece.endswith(marker):
            self._parser.mark(self._ends[-1][0] - len(marker), marker)
        if self._guide and self._guide.is_complete:
            stats.finish = "stop"
        elif stats.answer_tokens in (self._settings.max_tokens, self._room):
            stats.finish = "max_tokens" if stats.answer_tokens == self._settings.max_tokens else "context"
        if stats.finish:
            piece += self._detokenizer.rest().rstrip("\ufffd")
        if alternatives is None:
            return self._show(piece, token, ())
        self.logprobs.append(logprob(self._detokenizer.tokenizer, alternatives, logits, token))
        return self._show(piece, token, (self.logprobs[-1],))

    def draft(self) -> list[int]:
        """Guesses at the next tokens, short of one that would end the answer."""
        if self._drafter is None or not (draft := self._drafter.draft()):
            return []
        for most in filter(None, (self._settings.max_tokens, self._room)):
            del draft[most - self.stats.answer_tokens - 1 :]
        return list(takewhile(lambda token: token not in self._settings.stop_tokens, draft))

    def shown(self, written: str) -> tuple[Array, str]:
        """For what was once written: the prompt and it as tokens, and an end that is only part of a token."""
        characters, tokens = self._end_of(written)
        return self.tokens[:tokens], written[characters:]

    @property
    def certain(self) -> int:
        """How many of `tokens` have been shown whole, so that they stay however the answer ends."""
        return self._end_of(self.so_far.written)[1]

    def timed(self, since: float, computed: int) -> None:
        """Count the step that began at `since`, in which the model computed that many tokens."""
        stats, seconds = self.stats, time.perf_counter() - since
        if stats.prefill_seconds:
            stats.decode_steps += 1
            stats.decode_seconds += seconds
        else:
            stats.prefilled_tokens, stats.prefill_seconds = computed, seconds

    def _end_of(self, written: str) -> tuple[int, int]:
        return next(end for end in reversed(self._ends) if end[0] <= len(written))

    def _ended(self, piece: str) -> str:
        if piece:
            self._ends.append((self._ends[-1][0] + len(piece), len(self.tokens)))
        return piece

    def _show(self, piece: str, token: int, logprobs: tuple[Logprob, ...]) -> Delta | None:
        stats = self.stats
        if self._stops is not None:
            special = self._detokenizer.hidden.get(token, "")
            piece = self._stops.add(piece, special, last=stats.finish is not None)
            if self._stops.found:
                stats.finish = "stop"
        new_text, new_reasoning, new_calls = piece, "", tuple[ToolCall, ...]()
        if self._parser is not None:
            new_text, new_reasoning, new_calls, _ = self._parser.add(piece, last=stats.finish is not None)
            if self._parser.is_complete:
                stats.finish = "stop"
        written, text, reasoning, calls = self.so_far
        self.so_far = AnswerSoFar(
            written + piece, text + new_text, reasoning + new_reasoning, calls + new_calls
        )
        delta = Delta(new_text, new_reasoning, new_calls, logprobs)
        return delta if any(delta) else None
