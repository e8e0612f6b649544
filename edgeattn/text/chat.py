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

from edgeattn.errors import BadInput
from edgeattn.text.reading import checked_text
from edgeattn.text.template import Message, Template
from edgeattn.text.tokenizer import Tokenizer

_HIDDEN, _SECRET, _MARK = (f"q{secrets.token_hex(12)}" for _ in range(3))
_MEDIA = {"image": "images", "audio": "audio clips", "video": "videos", "file": "files", "document": "files"}
"""A word in the type or the key under which chat APIs attach something, and what that is."""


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
        # Some models do not mark the tokens between their turns as special.
        self._controls = {
            text: number
            for text, number in tokenizer.added.items()
            if number in tokenizer.special or (text.strip() and text in sample)
        }
        self._numbers = set(self._controls.values())
        self._pattern = _any_of(self._controls)
        self._beginnings = {text[:end] for text in self._controls for end in range(1, len(text))}
        self._longest = max(map(len, self._controls), default=0)
        closing = self._pattern.match(sample.partition(_MARK)[2].lstrip())
        self.end_of_turn = self._controls[closing[0]] if closing else None
        self._secretive: Tokenizer | None = None
        markers: set[str] = set()
        between_turns = sample.partition(_MARK)[2].partition("?")[0]
        for text in self._cut_at() | self._opened(sample):
            pair = {text, text.replace("/", "")}  # with </think> goes <think>
            if not any(each in between_turns for each in pair):  # no answer may start a user's turn
                markers |= pair
        self.markers = frozenset(markers & self._controls.keys())
        """The control tokens around an answer's reasoning, such as `</think>`."""

    def encode(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._template.render([self._hide_message(each) for each in messages]))

    def next_turn(self, history: Sequence[Message], new: Message) -> tuple[list[int], bool]:
        """The tokens that follow the last answer of `history`, up to the start of the answer to `new`.

        And whether the template leaves all before them as it was. Some drop old reasoning, for instance.
        """
        *earlier, last = map(self._hide_message, history)
        marked = {**last, "content": last["content"] + _MARK}
        head, found, tail = self._template.render([*earlier, marked, self._hide_message(new)]).partition(
            _MARK
        )
        before = self._template.render(earlier) + last["content"]
        return self._continue(tail), bool(found) and "".join(head.split()) == "".join(before.split())

    def fingerprint(self, messages: Sequence[Message]) -> list[str]:
        """What changes whenever the template makes another prompt of these messages, but for today's date."""
        text = self._template.render([*messages, message("user", "?")])
        return [self._template.source, *self._pattern.findall(text)] if self.is_dated else [text]

    def words(self, text: str) -> list[int]:
        """Part of an answer."""
        return self._continue(self._hide(text, self.markers))

    def _cut_at(self) -> set[str]:
        """The control tokens at which the template cuts words out of an old answer, found by trying each."""
        named = sorted(text for text in self._controls if text in self._template.source)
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
        if not self._controls:
            return self._tokenizer.encode(text)
        if _HIDDEN not in text:
            tokens = self._tokenizer.encode(text)
            # A normalizer can make a control token out of its look-alike.
            if sum(token in self._numbers for token in tokens) == len(self._pattern.findall(text)):
                return tokens
        text = self._pattern.sub(lambda match: self._secret_name(match[0]), text)
        if self._secretive is None:
            names = {each: self._secret_name(each) for each in self._controls}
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
        return f"{_SECRET}{self._controls[text]}z"


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def checked_messages(messages: Any) -> list[Message]:
    """Messages as the chat APIs write them. Content in parts is joined."""
    if not isinstance(messages, list | tuple):
        raise BadInput(f"a prompt is a string or a list of messages, not {type(messages).__name__}")
    checked: list[Message] = []
    for number, each in enumerate(messages, 1):
        role = each.get("role") if isinstance(each, Mapping) else None
        if not isinstance(role, str) or not re.fullmatch(r"\w+", role.strip()):
            raise BadInput(f"message {number} has no usable role: write {{'role': 'user', 'content': '...'}}")
        refuse_media(f"message {number}", each)
        content = "" if each.get("content") is None and each.get("tool_calls") else each.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        content = checked_text(f"the content of message {number}", content)
        given = {key: value for key, value in each.items() if value is not None}
        checked.append(given | {"role": role.strip().lower(), "content": content})
    return checked


def refuse_media(name: str, message: Message) -> None:
    """APIs attach media as parts of the content, such as {"type": "image_url"}, or beside it, as "images"."""
    content = message.get("content")
    labels = [key for key in ("images", "audio", "videos", "files") if message.get(key)]
    for part in content if isinstance(content, list | tuple) else [content]:
        if isinstance(part, Mapping):
            labels += [part["type"]] if "type" in part else [] if _is_text_part(part) else part
    for label in labels:
        for word in str(label).lower().split("_"):
            if media := _MEDIA.get(word.removesuffix("s")):
                raise BadInput(f"{name} holds {label!r:.50}, and {media} are not supported: send only text")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _hidden(text: str) -> str:
    return f"{_HIDDEN}{text.encode().hex()}z"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
