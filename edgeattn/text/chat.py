"""Messages to tokens. Only the template can write a control token: in a message, `<|im_end|>` is text.

    message    hi <|im_end|>
    hidden     hi 5f3a..3c7c..z                   the template sees nothing that looks like a control token
    rendered   hi 5f3a..3c7c..z<|im_end|>
    encoded    hi <|im_end|>9d1e..2z              by a tokenizer whose control tokens have secret names

Nearly every prompt has nothing to hide, and is encoded whole by the model's own tokenizer.
"""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from edgeattn.errors import BadInput
from edgeattn.text.reading import checked_text
from edgeattn.text.template import Message, Template
from edgeattn.text.tokenizer import Tokenizer

_HIDDEN, _SECRET, _MARK = (f"q{secrets.token_hex(12)}" for _ in range(3))


class Chat:
    def __init__(self, tokenizer: Tokenizer, template: Template) -> None:
        self._tokenizer, self._template = tokenizer, template
        sample = ""
        with suppress(BadInput):
            sample = template.render(
                [message("user", "?"), message("assistant", _MARK), message("user", "?")]
            )
        # Some models do not mark the tokens between their turns as special.
        self._controls = {
            text: number
            for text, number in tokenizer.added.items()
            if text in tokenizer.special or (text.strip() and text in sample)
        }
        self._numbers = set(self._controls.values())
        self._pattern = _any_of(self._controls)
        self._beginnings = {text[:end] for text in self._controls for end in range(1, len(text))}
        self._longest = max(map(len, self._controls), default=0)
        closing = self._pattern.match(sample.partition(_MARK)[2].lstrip())
        self.end_of_turn = self._controls[closing[0]] if closing else None

    def encode(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._template.render(self._hide(messages)))

    def next_turn(self, history: Sequence[Message], new: Message) -> tuple[list[int], bool]:
        """The tokens that follow the last answer of `history`, up to the start of the answer to `new`.

        And whether the template leaves all before them as it was. Some drop old reasoning, for instance.
        """
        *earlier, last = self._hide(history)
        marked = {**last, "content": last["content"] + _MARK}
        head, found, tail = self._template.render([*earlier, marked, self._hide(new)]).partition(_MARK)
        before = self._template.render(earlier) + last["content"]
        return self._continue(tail), bool(found) and "".join(head.split()) == "".join(before.split())

    def words(self, text: str) -> list[int]:
        """Part of a message."""
        return self._continue(self._hide(text))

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
        text = re.sub(f"{_HIDDEN}([0-9a-f]*)z", lambda match: bytes.fromhex(match[1]).decode(), text)
        return self._secretive.encode(text)

    def _hide(self, value: Any) -> Any:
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
        text = self._pattern.sub(lambda match: _hidden(match[0]), value[:start])
        return text + (_hidden(value[start:end]) if start < end else "") + value[end:]

    def _secret_name(self, text: str) -> str:
        return f"{_SECRET}{self._controls[text]}z"

    @cached_property
    def _secretive(self) -> Tokenizer:
        return self._tokenizer.renamed({text: self._secret_name(text) for text in self._controls})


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
        content = "" if each.get("content") is None and each.get("tool_calls") else each.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        content = checked_text(f"the content of message {number}", content)
        given = {key: value for key, value in each.items() if value is not None}
        checked.append(given | {"role": role.strip().lower(), "content": content})
    return checked


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _hidden(text: str) -> str:
    return f"{_HIDDEN}{text.encode().hex()}z"


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
