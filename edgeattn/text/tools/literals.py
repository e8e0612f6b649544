"""Values as models write them in a call: JSON, Python's literals, Gemma's, or a mix of those.

JSON      {"city": "Oslo", "exact": true}
Python    (city='Oslo', exact=True)
Gemma     {city:<|"|>Oslo<|"|>,exact:true}
"""

import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

GEMMA_QUOTE = '<|"|>'
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_QUOTE = re.escape(GEMMA_QUOTE)
# A template that writes 'it's' escapes nothing, so a string ends only where a value can.
_SINGLE_QUOTED = r"(?s)'((?:[^\\]|\\.)*?)'(?=\s*(?:[,:\])}]|$))"


class LiteralReader:
    """Reads from left to right. Whatever it does not find is a ValueError."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        """After any spaces."""
        start = len(self._text) - len(self._text[self._at :].lstrip())
        if match := re.compile(pattern).match(self._text, start):
            self._at = match.end()
        return match

    def expect(self, pattern: str) -> str:
        if match := self.take(pattern):
            return match[0]
        raise ValueError(f"{pattern} is missing at character {self._at}")

    def whole(self, result: T) -> T:
        """`result`, if nothing is left."""
        self.expect(r"\Z")
        return result

    def items(self, read: Callable[[], T], end: str) -> list[T]:
        """What stands between commas, up to `end`."""
        found = []
        while not self.take(end):
            found.append(read())
            self.expect(f",|(?={end})")
        return found

    def pairs(self, between: str, end: str) -> dict[str, Any]:
        def pair() -> tuple[str, Any]:
            key = self._string()
            key = self.expect(rf"[^{between},]+").rstrip() if key is None else key
            self.expect(between)
            return key, self.value()

        return dict(self.items(pair, end))

    def value(self) -> Any:
        if self.take(r"\{"):
            return self.pairs(":", r"\}")
        if self.take(r"\["):
            return self.items(self.value, r"\]")
        if (text := self._string()) is not None:
            return text
        word = self.expect(r"[\w.+-]+")
        if word in _WORDS:
            return _WORDS[word]
        if math.isfinite(number := json.loads(word)):
            return number
        raise ValueError(f"{word} is no JSON number")

    def _string(self) -> str | None:
        if match := self.take(f"(?s){_QUOTE}(.*?){_QUOTE}"):
            return match[1]
        if match := self.take(r'(?s)"((?:[^"\\]|\\.)*)"') or self.take(_SINGLE_QUOTED):
            return _unescaped(match[1])
        return None


def _unescaped(text: str) -> str:
    """JSON's escapes, and Python's \\'. Any other backslash stands for itself, as in Python."""

    def meaning(match: re.Match[str]) -> str:
        return "'" if match[0] == "\\'" else str(json.loads(f'"{match[0]}"'))

    text = re.sub(r"""(?:\\u[0-9a-fA-F]{4})+|\\['"\\/bfnrt]""", meaning, text)
    text.encode()  # refuses half of a surrogate pair
    return text
