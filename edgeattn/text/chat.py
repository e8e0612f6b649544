"""Messages to tokens. Only the template can write a control token: in a message, `<|im_end|>` is text.

    message    hi <|im_end|>
    hidden     hi 5f3a..3c7c..z                   the template sees nothing that looks like a control token
    rendered   hi 5f3a..3c7c..z<|im_end|>
    encoded    hi <|im_end|>9d1e..2z              by a tokenizer whose control tokens have secret names

Nearly every prompt has nothing to hide, and is encoded whole by the model's own tokenizer.

The exception is an assistant's reasoning. A template that cuts it out at `</think>` has to see that marker.
"""

import functools
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from edgeattn.decode.prefix_cache import common_prefix
from edgeattn.errors import BadInput
from edgeattn.text.messages import is_continued, message
from edgeattn.text.syntax import find_reasoning
from edgeattn.text.template import NO_VARIABLES, Message, Template, Variables
from edgeattn.text.tokenizer import Tokenizer
from edgeattn.text.tools.formats import PLAIN, find_format
from edgeattn.text.tools.prompting import as_plain_messages, with_short_ids

_HIDDEN, _SECRET, _MARK = (f"q{secrets.token_hex(12)}" for _ in range(3))
_LONGEST_OPENING = 32  # tokens, from the end of a message to the start of its answer


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.is_dated = "strftime_now" in template.source
        """Whether the template writes today's date, as Llama 3's does."""
        sample = ""
        with suppress(BadInput):
            sample = template.render(
                [message("user", "?"), message("assistant", _MARK), message("user", "?")]
            )
        self.reasoning = find_reasoning(template.source, tokenizer.added)
        self.call_format = find_format(template.source, tokenizer.added)
        around = {*(self.reasoning or ())[:2]}
        named = {*around, self.call_format.opening, self.call_format.closing, *self.call_format.inner}
        named.update(re.findall(r"</?tool\w*>", template.source))
        # Some models do not mark the tokens around their turns, reasoning and tools as special.
        self.controls = {
            text: number
            for text, number in tokenizer.added.items()
            if number in tokenizer.special or text in named or (text.strip() and text in sample)
        }
        self._numbers = set(self.controls.values())
        self._pattern = _any_of(self.controls)
        self._beginnings = {text[:end] for text in self.controls for end in range(1, len(text))}
        self._longest = max(map(len, self.controls), default=0)
        closing = self._pattern.match(sample.partition(_MARK)[2].lstrip())
        self.end_of_turn = self.controls[closing[0]] if closing else None
        self._before_old_answer = sample.partition(_MARK)[0].rpartition("?")[2]
        self._secretive: Tokenizer | None = None
        markers: set[str] = set()
        between_turns = sample.partition(_MARK)[2].partition("?")[0]
        for text in self._cut_at() | self._opened(sample) | around:
            pair = {text, text.replace("/", "")}  # with </think> goes <think>
            if not any(each in between_turns for each in pair):  # no answer may start a user's turn
                markers |= pair
        self.markers = frozenset(markers & self.controls.keys())
        """The control tokens around an answer's reasoning, such as `</think>`."""

    def encode(self, messages: Sequence[Message], variables: Variables = NO_VARIABLES) -> list[int]:
        """Up to where the answer starts, which is at the end of a last message of the assistant's."""
        if not (messages and is_continued(messages[-1])):
            return self._encode(self._render(messages, variables))
        *earlier, last = messages
        marked = {**last, "content": f"{last['content']}{_MARK}\t"}
        head, found, tail = self._render([*earlier, marked], variables, opens=False).partition(_MARK)
        if not found:
            raise BadInput("the model's chat template leaves out the last message, so it cannot be continued")
        # A template that trims messages has taught the model nothing that ends in a space.
        return self._encode(head if tail.startswith("\t") or not last["content"].strip() else head.rstrip())

    def next_turn(
        self, history: Sequence[Message], new: Sequence[Message], variables: Variables = NO_VARIABLES
    ) -> tuple[list[int], bool]:
        """The tokens that follow the last answer of `history`, up to the start of the answer to `new`.

        And whether the template leaves all before them as it was. Some drop old reasoning, for instance.
        """
        *earlier, last = history
        marked = {**last, "content": last["content"] + _MARK}
        head, found, tail = self._render([*earlier, marked, *new], variables).partition(_MARK)
        before = self._render(earlier, variables) if earlier else ""
        before += self._with_reasoning(self._hide_message(last), self._is_reasoning(before))
        return self._continue(tail), bool(found) and "".join(head.split()) == "".join(before.split())

    def unsettled(self, prompt: Sequence[int]) -> int:
        """How many last tokens of a prompt the template leaves out once the answer is an old one.

        Qwen's opens the reasoning with `<think>`, and drops that with the reasoning.
        """
        found, last = self._pattern.search(self._before_old_answer), list(prompt[-_LONGEST_OPENING:])
        if not found or self.controls[found[0]] not in last:
            return 0
        opening = last[-1 - last[::-1].index(self.controls[found[0]]) :]
        old = self._encode(self._before_old_answer[found.start() :])
        return len(opening) - common_prefix(np.array(opening), np.array(old))

    def is_reasoning(self, prompt: Sequence[int]) -> bool:
        """Whether the prompt's last control token opens the reasoning."""
        last = next((token for token in reversed(prompt) if token in self._numbers), None)
        return self.reasoning is not None and last == self.controls[self.reasoning.opening]

    def fingerprint(self, messages: Sequence[Message]) -> list[str]:
        """What changes whenever the template makes another prompt of these messages, but for today's date."""
        text = self._template.render([*messages, message("user", "?")])
        return [self._template.source, *self._pattern.findall(text)] if self.is_dated else [text]

    def words(self, text: str) -> list[int]:
        """Part of an answer."""
        return self._continue(self._hide(text, self.markers))

    def _render(self, messages: Sequence[Message], variables: Variables, *, opens: bool = True) -> str:
        """With all that the caller wrote hidden. What the template cannot write is put in the content."""
        source, form = self._template.source, self.call_format
        hidden, variables = [self._hide_message(each) for each in messages], self._hide(variables)
        if "reasoning_content" not in source:
            hidden = [{**each, "content": self._with_reasoning(each)} for each in hidden]
        if form is PLAIN or "tool_calls" not in source:
            hidden = as_plain_messages(hidden, variables.pop("tools", []) if form is PLAIN else None, form)
        elif form.opening == "[TOOL_CALLS]":
            hidden = with_short_ids(hidden)
        return self._template.render(hidden, variables, opens=opens)

    def _with_reasoning(self, message: Message, is_open: bool = False) -> str:
        content: str = message["content"]
        if self.reasoning is None or not (is_open or "reasoning_content" in message):
            return content
        opening, closing, heading = self.reasoning
        return (
            f"{(opening + heading) * (not is_open)}{message.get('reasoning_content', '')}{closing}{content}"
        )

    def _is_reasoning(self, prompt: str) -> bool:
        return self.is_reasoning([self.controls[each] for each in self._pattern.findall(prompt)[-1:]])

    def _cut_at(self) -> set[str]:
        """The control tokens at which the template cuts words out of an old answer, found by trying each."""
        named = sorted(text for text in self.controls if text in self._template.source)
        # Each comes twice, so that any two come in both orders.
        answer = "".join(f"{text} {_MARK}{place} " for place, text in enumerate(["", *named, *named]))

        @functools.cache
        def kept(*shown: str) -> list[str]:
            turn = [message("user", "?"), message("assistant", self._hide(answer, shown))]
            rendered = self._template.render([*turn, *turn, turn[0]])  # some keep the last answer whole
            return re.findall(rf"{_MARK}\d+", rendered)

        with suppress(BadInput):
            if kept(*named) != kept():
                return {
                    text
                    for text in named
                    if kept(text) != kept() or kept(*(each for each in named if each != text)) != kept(*named)
                }
        return set()

    def _opened(self, sample: str) -> set[str]:
        """The closing tags that an answer is to write, as where the prompt ends in `<think>`."""
        opened = set(self._pattern.findall(sample.rpartition("?")[2]))
        return {text for text in self._tokenizer.added if "/" in text and text.replace("/", "") in opened}

    def _continue(self, text: str) -> list[int]:
        """Many tokenizers put a space before a text, which the middle of one must not get."""
        lead, tokens = self._encode("0"), self._encode(f"0{text}")
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self._encode(text)

    def _encode(self, text: str) -> list[int]:
        if not self.controls:
            return self._tokenizer.encode(text)
        if _HIDDEN not in text:
            tokens = self._tokenizer.encode(text)
            # A normalizer can make a control token out of its look-alike.
            if sum(token in self._numbers for token in tokens) == len(self._pattern.findall(text)):
                return tokens
        text = self._pattern.sub(lambda match: self._secret_name(match[0]), text)
        if self._secretive is None:
            names = {each: self._secret_name(each) for each in self.controls}
            self._secretive = self._tokenizer.renamed(names)
        text = re.sub(f"{_HIDDEN}([0-9a-f]*)z", lambda match: bytes.fromhex(match[1]).decode(), text)
        return self._secretive.encode(text)

    def _hide_message(self, message: Message) -> Message:
        shown = self.markers if message["role"] == "assistant" else ()
        return {
            self._hide(key): self._hide(value, shown if key == "content" else ())
            for key, value in message.items()
        }

    def _hide(self, value: Any, shown: Collection[str] = ()) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(each) for each in value]
        if not isinstance(value, str):
            return value
        # The start of a control token is hidden too, where the next message could complete it.
        end = len(value.rstrip())
        starts = range(max(end - self._longest, 0), end)
        start = next((each for each in starts if value[each:end] in self._beginnings), end)
        text = self._pattern.sub(
            lambda match: match[0] if match[0] in shown else _hidden(match[0]), value[:start]
        )
        return text + (_hidden(value[start:end]) if start < end else "") + value[end:]

    def _secret_name(self, text: str) -> str:
        return f"{_SECRET}{self.controls[text]}z"


def _hidden(text: str) -> str:
    return f"{_HIDDEN}{text.encode().hex()}z"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
