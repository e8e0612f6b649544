"""From what a user asks to an answer that is ready to be written."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgeattn.decode.scheduler import Scheduler
from edgeattn.errors import BadInput
from edgeattn.op import Array
from edgeattn.text.answer import Answer
from edgeattn.text.chat import checked_messages, message
from edgeattn.text.folder import TextFiles
from edgeattn.text.options import settle
from edgeattn.text.reading import checked_text
from edgeattn.text.template import Message
from edgeattn.text.tokenizer import Detokenizer

_CHARACTERS_PER_TOKEN = 16  # more than any prose has


class Prompts:
    def __init__(self, files: TextFiles, scheduler: Scheduler) -> None:
        self.files, self._scheduler = files, scheduler

    def open(self, prompt: Any, raw: bool, options: Mapping[str, Any]) -> tuple[Answer, int]:
        """The answer to a string or messages, and how many first tokens a slide should keep."""
        if isinstance(prompt, str) and (raw or not self.files.has_template):
            self.check(prompt)
            tokens = self.files.tokenizer.encode(prompt, framed=True)
            return self.answer(np.array(tokens, np.int32), options, raw=True), 0
        if raw:
            raise BadInput(f"a raw prompt is a string, not {type(prompt).__name__}")
        messages = checked_messages([message("user", prompt)] if isinstance(prompt, str) else prompt)
        self.check("".join(each["content"] for each in messages if each["role"] != "system"))
        tokens = self.files.chat.encode(messages)
        return self.answer(np.array(tokens, np.int32), options), self.head(messages)

    def answer(self, tokens: Array, options: Mapping[str, Any], *, raw: bool = False) -> Answer:
        scheduler, files = self._scheduler, self.files
        size, own_stops = scheduler.failover.decoder.vocab_size, files.stop_tokens(raw=raw)
        settings = settle(options, files.generation.defaults(options, size), own_stops)
        if not len(tokens):
            raise BadInput("the prompt is empty: the model's tokenizer makes no tokens of it")
        if (last := int(tokens.max())) >= size:
            raise BadInput(
                f"the tokenizer gives token {last}, but the model has {size}: use its own tokenizer"
            )
        if (stop := max(settings.stop_tokens.difference(own_stops), default=0)) >= size:
            raise BadInput(f"stop token {stop} can never come: the model's tokens are 0 to {size - 1}")
        scheduler.capacity.require(len(tokens))
        # The last token is never fed back, so it needs no room. A sliding answer has to end somewhere too.
        room = scheduler.capacity.context
        if room is not None and not scheduler.capacity.slides:
            room -= len(tokens) - 1
        elif settings.max_tokens is not None:
            room = None
        before, shown = (tokens.tolist(), ()) if raw else ((), files.chat.markers)
        return Answer(tokens, settings, Detokenizer(files.tokenizer, before, shown), room)

    def check(self, text: Any) -> None:
        """Refuse a text that is far too long without waiting for all of its tokens."""
        if not checked_text("the prompt", text).strip():
            raise BadInput("the prompt is empty: give the model something to answer")
        context = self._scheduler.capacity.context
        if (
            context is None
            or self._scheduler.capacity.slides
            or len(text) <= (sample := context * _CHARACTERS_PER_TOKEN)
        ):
            return
        if (tokens := len(self.files.tokenizer.encode(text[:sample]))) > 2 * context:
            raise BadInput(
                f"over {tokens} tokens are beyond the model's context of {context}: shorten the prompt"
            )

    def head(self, messages: Sequence[Message]) -> int:
        """Enough tokens for the system prompt and the template's words around it."""
        if not self._scheduler.capacity.slides or not messages or messages[0]["role"] != "system":
            return 0
        return len(self.files.chat.encode([messages[0], message("user", "?")]))
