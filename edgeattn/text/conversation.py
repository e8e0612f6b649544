"""A chat with a model."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

from edgeattn.decode.blame import blame
from edgeattn.decode.prefix_cache import CachedSequence
from edgeattn.errors import BadInput
from edgeattn.op import Array, checks
from edgeattn.text.answer import Answer, AnswerSoFar
from edgeattn.text.background import Background
from edgeattn.text.generating import Job, Steps, steps_of
from edgeattn.text.history import History, joined
from edgeattn.text.messages import refuse_media
from edgeattn.text.parsing import Delta
from edgeattn.text.prompts import Prompts
from edgeattn.text.saving import Saver
from edgeattn.text.stream import Deltas, Stream
from edgeattn.text.template import Message, Variables
from edgeattn.text.turns import next_prompt

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from edgeattn.text.options import Options

_LazyHistory: TypeAlias = History | Callable[[], History]
"""During an answer, the history is built only if someone looks: doing so for each token would slow it."""

_MOVED_ON = "the conversation has moved on since this answer began: send the message again"


class Conversation:
    """Made by `Model.conversation` or `Model.resume`. A call that fails leaves it as it was."""

    def __init__(
        self,
        background: Background,
        prompts: Prompts,
        saver: Saver,
        history: History,
        sequence: CachedSequence,
    ) -> None:
        self._background, self._scheduler = background, background.scheduler
        self._prompts, self._saver = prompts, saver
        self._state: _LazyHistory = history
        self._sequence = sequence
        sequence.head = prompts.head(history.messages)

    def __len__(self) -> int:
        """In tokens."""
        return len(self._history.tokens)

    def __bool__(self) -> bool:
        return True

    @property
    def system(self) -> str | None:
        return self._history.system

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [copy.deepcopy(dict(each)) for each in self._history.messages]

    @property
    def tokens(self) -> list[int]:
        """All of them, also those that a slide has left out."""
        tokens: list[int] = self._history.tokens.tolist()
        return tokens

    def send(self, text: str | Sequence[Message], **options: Unpack[Options]) -> Stream:
        """The answer to a user's text, or to messages, such as the results of tools.

        If you stop reading, or press Ctrl-C, it stays as far as it got.
        """
        refuse_media("the message", {"content": text})
        asked = self._prompts.messages(text)
        if asked[-1]["role"] == "assistant":
            raise BadInput("the last message to send is the assistant's: `generate` can continue it")
        return self._ask(self._history, asked, options)

    def retry(self, **options: Unpack[Options]) -> Stream:
        """Another answer to the last message. If it fails, the old one stays."""
        turns = self._history.turns
        if not turns or not turns[-1].messages or turns[-1].asked[-1]["role"] == "assistant":
            raise BadInput("there is no answer to retry: send a message first")
        return self._ask(self._history.undone(), turns[-1].asked, options)

    def feed(self, token_ids: Any, *, all_logits: bool = False) -> Array:
        """Add tokens as they are. Gives float32 logits: (vocab,) after the last, or (tokens, vocab)."""
        new = checks.integers("token_ids", token_ids, ["tokens"])
        if not len(new):
            raise BadInput("token_ids is empty: feed at least one token")
        size = self._scheduler.failover.decoder.vocab_size
        for token in new.tolist():
            if not 0 <= token < size:
                raise BadInput(f"token_ids holds {token}, but the model's tokens are 0 to {size - 1}")
        after = self._history.fed(new)
        rows = len(new) if all_logits else 1
        logits = self._scheduler.logits(self._sequence, after.tokens, self._history.tokens, rows)
        # A NaN in a token's hidden state reaches all of its logits, so the first of each row tells.
        if any(map(math.isnan, logits.flat[::size].tolist())):
            raise blame(self._scheduler, self._sequence, after.tokens, math.nan)
        self._state = after
        return logits.reshape(rows, size) if all_logits else logits

    def undo(self) -> None:
        """Take back the last `send` or `feed`."""
        if not self._history.turns:
            raise BadInput("there is nothing to undo: the conversation is empty")
        self._state = self._history.undone()
        self._scheduler.rewind(self._sequence, self._history.tokens)

    def save(self, path: str | PathLike[str]) -> None:
        """Write it with its cache, for `Model.resume`. If that fails, an earlier file stays as it was."""
        self._saver.save(path, self._history, self._sequence)

    def close(self) -> None:
        """Free its cache. If it is used again, the cache is rebuilt."""
        with self._scheduler.lock:
            self._sequence.drop()

    @property
    def _history(self) -> History:
        return self._state if isinstance(self._state, History) else self._state()

    def _ask(self, history: History, asked: Sequence[Message], options: Mapping[str, Any]) -> Stream:
        prompts = self._prompts
        settings = prompts.settings(options)
        variables = settings.variables
        answer = prompts.answer(next_prompt(prompts.files, history, asked, variables), settings)
        self._sequence.head = prompts.head(history.messages, variables)
        job = Job(self._reply(self._state, history, asked, variables, answer))
        return Stream(Deltas(self._background, job), answer)

    def _reply(
        self,
        before: _LazyHistory,
        base: History,
        asked: Sequence[Message],
        variables: Variables,
        answer: Answer,
    ) -> Steps:
        """Add a turn to `base`, as far as it has been read. An error goes back to `before`."""
        ours = before

        def with_answer(so_far: AnswerSoFar) -> History:
            tokens, rest = answer.shown(so_far.written)
            if rest:
                tokens = joined(tokens, self._prompts.files.chat.words(rest))
            return base.then(tokens, [*asked, so_far.message], variables)

        try:
            if self._state is not ours:
                raise BadInput(_MOVED_ON)
            with closing(steps_of(self._scheduler, self._sequence, answer)) as steps:
                for item in steps:
                    if isinstance(item, Delta):
                        self._state = ours = partial(with_answer, answer.so_far)
                    yield item
                    if self._state is not ours:
                        raise BadInput(_MOVED_ON)
            self._state = ours = with_answer(answer.so_far)
        except Exception:
            if self._state is ours:
                self._state = before
                self._scheduler.rewind(self._sequence, self._history.tokens)
            raise
