"""From what a user asks to an answer that is ready to be written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgeattn.decode.drafter import Drafter
from edgeattn.decode.scheduler import Scheduler
from edgeattn.errors import BadInput, ContextFull
from edgeattn.op import Array
from edgeattn.text.answer import Answer
from edgeattn.text.folder import TextFiles
from edgeattn.text.guide import Guide
from edgeattn.text.messages import checked_messages, is_continued, message
from edgeattn.text.options import Settings, settle
from edgeattn.text.reading import checked_text
from edgeattn.text.syntax import Syntax
from edgeattn.text.template import NO_VARIABLES, Message, Variables
from edgeattn.text.tokenizer import Detokenizer
from edgeattn.text.tools.formats import PLAIN

_CHARACTERS_PER_TOKEN = 16  # more than any prose has


class Prompts:
    def __init__(self, files: TextFiles, scheduler: Scheduler) -> None:
        self.files, self._scheduler = files, scheduler

    def open(self, prompt: Any, raw: bool, options: Mapping[str, Any]) -> tuple[Answer, int]:
        """The answer to a string or messages, and how many first tokens a slide should keep."""
        if isinstance(prompt, str) and (raw or not self.files.has_template):
            self.check(prompt)
            settings = self.settings(options, raw=True)
            tokens = self.files.tokenizer.encode(prompt, framed=True)
            return self.answer(np.array(tokens, np.int32), settings, raw=True), 0
        if raw:
            raise BadInput(f"a raw prompt is a string, not {type(prompt).__name__}")
        messages = self.messages(prompt)
        settings = self.settings(options)
        tokens = self.files.chat.encode(messages, settings.variables)
        begun = messages[-1]["content"] if is_continued(messages[-1]) else ""
        answer = self.answer(np.array(tokens, np.int32), settings, begun=begun)
        return answer, self.head(messages, settings.variables)

    def messages(self, prompt: Any) -> list[Message]:
        """A string is a user's."""
        if isinstance(prompt, str):
            self.check(prompt)
            return [message("user", prompt)]
        messages = checked_messages(prompt)
        text = "".join(each["content"] for each in messages if each["role"] != "system")
        if text.strip() or not any(each["role"] == "tool" for each in messages):  # a result may be empty
            self.check(text)
        self._check_length("".join(each["content"] for each in messages if each["role"] == "system"))
        return messages

    def settings(self, options: Mapping[str, Any], *, raw: bool = False) -> Settings:
        files, size = self.files, self._scheduler.failover.decoder.vocab_size
        own_stops = files.stop_tokens(raw=raw)
        settings = settle(options, files.generation.defaults(options, size), own_stops)
        if (stop := max(settings.stop_tokens.difference(own_stops), default=0)) >= size:
            raise BadInput(f"stop token {stop} can never come: the model's tokens are 0 to {size - 1}")
        if (biased := max(dict(settings.logit_bias), default=0)) >= size:
            raise BadInput(
                f"logit_bias has token {biased}, but the model's are 0 to {size - 1}", about="logit_bias"
            )
        if raw and settings.variables:
            raise BadInput("tools and template_options need messages and a chat template, not raw text")
        if settings.callable_tools:
            ends = {files.tokenizer.added[each] for each in files.chat.call_format.ends}
            return replace(settings, stop_tokens=settings.stop_tokens | ends)
        return settings

    def answer(self, tokens: Array, settings: Settings, *, raw: bool = False, begun: str = "") -> Answer:
        """`begun` is the text of the answer with which the prompt ends."""
        scheduler, files = self._scheduler, self.files
        size = scheduler.failover.decoder.vocab_size
        if not len(tokens):
            raise BadInput("the prompt is empty: the model's tokenizer makes no tokens of it")
        if (last := int(tokens.max())) >= size:
            raise BadInput(
                f"the tokenizer gives token {last}, but the model has {size}: use its own tokenizer"
            )
        scheduler.capacity.require(len(tokens))
        # The last token is never fed back, so it needs no room. A sliding answer has to end somewhere too.
        room = scheduler.capacity.context
        if room is not None and not scheduler.capacity.slides:
            room -= len(tokens) - 1
        elif settings.max_tokens is not None:
            room = None

        syntax, guide = self._syntax(tokens, settings, raw), None
        if syntax.is_enforced:
            about = "tools" if settings.json_schema is None or syntax.must_call else "json_schema"
            grammar = syntax.grammar(files.tokenizer.added)
            guide = Guide(files.guide_vocabulary, grammar, settings.stop_tokens, about)
            if begun and not syntax.is_reasoning:
                guide.follow(files.chat.words(begun))
        shown = (
            () if raw else (*files.chat.markers, *syntax.markers, *syntax.format.inner * bool(syntax.tools))
        )
        detokenizer = Detokenizer(files.tokenizer, tokens.tolist() if raw or begun else (), shown)
        answer = Answer(tokens, settings, detokenizer, room, syntax, guide, self._drafter(tokens, settings))
        if scheduler.prefixes.most_snapshots and not (raw or begun):
            answer.settled = min(answer.settled, len(tokens) - files.chat.unsettled(tokens.tolist()))
        return answer

    def check(self, text: Any) -> None:
        if not checked_text("the prompt", text).strip():
            raise BadInput("the prompt is empty: give the model something to answer")
        self._check_length(text)

    def _check_length(self, text: str) -> None:
        """Refuse a text that is far too long without waiting for all of its tokens."""
        context = self._scheduler.capacity.context
        if (
            context is None
            or self._scheduler.capacity.slides
            or len(text) <= (sample := context * _CHARACTERS_PER_TOKEN)
        ):
            return
        if (tokens := len(self.files.tokenizer.encode(text[:sample]))) > 2 * context:
            raise ContextFull(
                f"over {tokens} tokens are beyond the model's context of {context}: shorten the prompt"
            )

    def head(self, messages: Sequence[Message], variables: Variables = NO_VARIABLES) -> int:
        """Enough tokens for the system prompt, the tools, and the template's words around them."""
        system = [each for each in messages[:1] if each["role"] == "system"]
        if not self._scheduler.capacity.slides or not (system or "tools" in variables):
            return 0
        return len(self.files.chat.encode([*system, message("user", "?")], variables))

    def _drafter(self, tokens: Array, settings: Settings) -> Drafter | None:
        """Only a whole model on the CPU gives a token the same logits in any company."""
        decoder = self._scheduler.failover.decoder
        is_exact = decoder.report.whole_model and not decoder.report.on_device
        wanted = is_exact if settings.speculate is None else settings.speculate
        return Drafter(tokens, rereads=decoder.manager.keeps_states) if wanted else None

    def _syntax(self, tokens: Array, settings: Settings, raw: bool) -> Syntax:
        chat = None if raw else self.files.chat
        return Syntax(
            reasoning=chat.reasoning if chat else None,
            is_reasoning=bool(chat and chat.reasoning and chat.is_reasoning(tokens.tolist())),
            schema=settings.json_schema,
            format=chat.call_format if chat else PLAIN,
            tools=settings.callable_tools,
            must_call=settings.tool_choice not in ("auto", "none"),
            several_calls=settings.parallel_tool_calls and isinstance(settings.tool_choice, str),
        )
