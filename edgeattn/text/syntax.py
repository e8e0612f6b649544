"""What an answer may hold: reasoning, then text or JSON, or calls to tools."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgeattn.text.lark import Lark
from edgeattn.text.tools.described import Tool
from edgeattn.text.tools.formats import CallFormat


class Reasoning(NamedTuple):
    """The control tokens around it."""

    opening: str
    closing: str
    heading: str = ""
    """A first line that is no part of it."""


_REASONINGS = (
    Reasoning("<think>", "</think>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>", "<channel|>", "thought\n"),
)


def find_reasoning(template: str, tokens: Collection[str]) -> Reasoning | None:
    """By the source of the chat template, and the tokenizer's added tokens."""
    for each in _REASONINGS:
        is_named = each.opening in template or each.closing in template
        if is_named and each.opening in tokens and each.closing in tokens:
            return each
    return None


@dataclass(frozen=True)
class Syntax:
    reasoning: Reasoning | None
    is_reasoning: bool
    """Whether the prompt has opened the reasoning."""
    schema: Mapping[str, Any] | None
    format: CallFormat
    tools: Mapping[str, Tool]
    """Those that may be called."""
    must_call: bool
    several_calls: bool

    @property
    def markers(self) -> list[str]:
        """The control tokens that begin and end the parts."""
        calls = (self.format.opening, self.format.closing) if self.tools else ()
        return [each for each in (*(self.reasoning or ())[:2], *calls) if each]

    @property
    def is_enforced(self) -> bool:
        return self.schema is not None or self.must_call or any(each.strict for each in self.tools.values())

    def grammar(self, tokens: Mapping[str, int]) -> str:
        """`tokens` are the tokenizer's added ones."""
        lark, ways = Lark(tokens), []
        if self.tools:
            ways.append(self.format.grammar(lark, [*self.tools.values()], several=self.several_calls))
        if self.must_call:
            answer = f"SPACE? {ways[0]}"
        elif self.schema is not None:
            answer = f"SPACE? ({' | '.join(map(lark.rule, [lark.json(self.schema), *ways]))})"
        elif self.format.opening is None:
            answer = rf"(SPACE? {ways[0]} | /\s*[^{{\s](?s:.*)/)"
        else:
            answer = f"TEXT? ({ways[0]})?"
        if self.reasoning is None:
            return lark.source(answer)
        rest = f"TEXT? {lark.token(self.reasoning.closing)}"
        reasoning = rest if self.is_reasoning else f"({lark.token(self.reasoning.opening)} {rest})?"
        return lark.source(f"{reasoning} {answer}")
