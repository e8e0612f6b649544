"""What a conversation has been through. It never changes: a conversation moves on by one assignment."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgeattn.decode.prefix_cache import NO_TOKENS, common_prefix
from edgeattn.op import Array
from edgeattn.text.template import NO_VARIABLES, Message, Variables


class Turn(NamedTuple):
    messages: tuple[Message, ...]
    """What was sent, and its answer. None for tokens that were fed."""
    start: int
    """How many tokens it left as they were."""
    replaced: tuple[int, ...]
    """Those that stood after them, where the template rewrote earlier turns."""
    variables: Variables = NO_VARIABLES
    """What the template got."""

    @property
    def asked(self) -> tuple[Message, ...]:
        """Its messages without the answer."""
        answered = len(self.messages) > 1 and self.messages[-1]["role"] == "assistant"
        return self.messages[:-1] if answered else self.messages


class History(NamedTuple):
    system: str | None
    tokens: Array = NO_TOKENS
    turns: tuple[Turn, ...] = ()

    @property
    def messages(self) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, *(message for turn in self.turns for message in turn.messages)]

    def then(self, tokens: Array, messages: Sequence[Message], variables: Variables) -> "History":
        """With one more turn, after which the tokens are these."""
        start = common_prefix(self.tokens, tokens)
        turn = Turn(tuple(messages), start, tuple(self.tokens[start:].tolist()), variables)
        return History(self.system, tokens, (*self.turns, turn))

    def fed(self, tokens: Array) -> "History":
        """With one more turn, which adds these tokens."""
        return History(
            self.system, joined(self.tokens, tokens), (*self.turns, Turn((), len(self.tokens), ()))
        )

    def undone(self) -> "History":
        *turns, last = self.turns
        return History(self.system, joined(self.tokens[: last.start], last.replaced), tuple(turns))

    def tokens_after_each_turn(self) -> list[Array]:
        found, history = [], self
        while history.turns:
            found.append(history.tokens)
            history = history.undone()
        return found[::-1]


def joined(tokens: Array, more: Sequence[int] | Array) -> Array:
    return np.concatenate([tokens, np.asarray(more, np.int32)])
