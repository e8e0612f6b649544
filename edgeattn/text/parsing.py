"""Split an answer, as it comes, into its reasoning, its text and its calls to tools.

    written    <think>\\nHm.\\n</think>\\n\\nOne moment.\\n<tool_call>{...}</tool_call>
    parts               Hm.                One moment.   a call

Only a control token begins or ends a part, so an answer can quote "<think>" in plain letters. The spaces
around those tokens belong to no part. What looks like a call and is not one stays text.
"""

from collections import deque
from typing import Literal, NamedTuple

from edgeattn.text.logprobs import Logprob
from edgeattn.text.syntax import Syntax
from edgeattn.text.tools.described import ToolCall

_BARE_CALLS = ('{"name"', '{"type"')


class Delta(NamedTuple):
    """What an answer has grown by."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()


class AnswerParser:
    def __init__(self, syntax: Syntax) -> None:
        self._syntax, self._format = syntax, syntax.format
        self._part: Literal["heading", "reasoning", "text", "call"]
        self._part = "reasoning" if syntax.is_reasoning else "text"
        self._trims = syntax.is_reasoning
        """Whether spaces are passed over, as after a marker."""
        self._held = ""
        """Spaces that a marker may follow, or a call so far."""
        self._may_be_bare = bool(syntax.tools) and self._format.opening is None
        self._marks: deque[tuple[int, str]] = deque()
        self._unread, self._read = "", 0
        self._text, self._reasoning, self._calls = "", "", list[ToolCall]()
        self.is_complete = False
        """Whether it has the one call that was wanted."""

    def mark(self, start: int, marker: str) -> None:
        """The marker that is about to be added, at this character of the answer, is a token."""
        self._marks.append((start, marker))

    def add(self, written: str, *, last: bool) -> Delta:
        self._unread += written
        while self._marks and self._marks[0][0] + len(self._marks[0][1]) <= self._read + len(self._unread):
            start, marker = self._marks.popleft()
            self._words(self._take(start - self._read))
            self._marker(self._take(len(marker)))
        # A stop string that begins within a marker holds back its end.
        self._words(self._take(self._marks[0][0] - self._read if self._marks else len(self._unread)))
        if last:
            self._finish()
        delta = Delta(self._text, self._reasoning, tuple(self._calls))
        self._text, self._reasoning, self._calls = "", "", []
        return delta

    def _take(self, count: int) -> str:
        taken, self._unread = self._unread[:count], self._unread[count:]
        self._read += len(taken)
        return taken

    def _words(self, words: str) -> None:
        if self.is_complete:
            return
        words, self._held = self._held + words, ""
        if self._part == "heading" and self._syntax.reasoning:
            heading = self._syntax.reasoning.heading
            if len(words) < len(heading) and heading.startswith(words):
                self._held = words
                return
            words, self._part = words.removeprefix(heading), "reasoning"
        if self._trims:
            words = words.lstrip()
            self._trims = not words
        if self._part == "text" and self._may_be_bare:
            start = "".join(words[:64].split())
            self._may_be_bare = any(start[: len(each)] == each[: len(start)] for each in _BARE_CALLS)
        if self._part == "call" or (self._part == "text" and self._may_be_bare):
            self._held = words
        elif self._part == "reasoning":
            self._reasoning += self._without_last_spaces(words)
        else:
            self._text += self._without_last_spaces(words) if self._syntax.tools else words

    def _without_last_spaces(self, words: str) -> str:
        kept = words.rstrip()
        self._held = words[len(kept) :]
        return kept

    def _marker(self, marker: str) -> None:
        reasoning, part = self._syntax.reasoning, self._part
        if part in ("heading", "reasoning") and reasoning and marker == reasoning.closing:
            self._begin("text")
        elif part == "text" and reasoning and marker == reasoning.opening and not self._held.strip():
            self._begin("heading")
        elif part == "text" and marker == self._format.opening:
            self._begin("call")
        elif part == "call" and marker in (self._format.opening, self._format.closing):
            self._end_call(marker if marker == self._format.closing else "")
            self._begin("text" if marker == self._format.closing else "call")
        else:
            self._words(marker)

    def _begin(self, part: Literal["heading", "text", "call"]) -> None:
        self._part, self._held, self._trims = part, "", part != "call"

    def _end_call(self, closing: str = "") -> None:
        if self.is_complete:
            return
        tools = self._syntax.tools
        try:
            calls = self._format.read(self._held, tools)
        except (ValueError, RecursionError):
            calls = []
        if calls and all(each.name in tools for each in calls):
            self._calls += calls if self._syntax.several_calls else calls[:1]
            self.is_complete = not self._syntax.several_calls
        else:
            self._text += (self._format.opening or "") + self._held + closing

    def _finish(self) -> None:
        if self._part == "call" or (self._part == "text" and self._may_be_bare):
            self._end_call()
        elif self._part == "text":
            self._text += self._held
        self._held = ""
