"""How each family writes a call to a tool: how to read one, and the grammar that allows only right ones."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from edgeattn.text.lark import Lark, is_free_text, literal
from edgeattn.text.tools.described import NAME, Tool, ToolCall
from edgeattn.text.tools.literals import GEMMA_QUOTE, LiteralReader


@dataclass(frozen=True)
class CallFormat:
    """Calls in JSON, each between two control tokens. Qwen 2.5 and 3, SmolLM3 and Granite 4 write:

    <tool_call>
    {"name": "weather", "arguments": {"city": "Oslo"}}
    </tool_call>
    """

    opening: str | None
    """None where an answer that is a call has nothing else."""
    closing: str | None = None
    """None where a call lasts until the next one, or the answer's end."""
    inner: tuple[str, ...] = ()
    """The control tokens within a call."""
    ends: tuple[str, ...] = ()
    """Tokens by which the model asks for the results."""
    listed: bool = False
    """Whether all calls stand in one [list], after one opening."""
    arguments: str = "arguments"

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        """From what stands after an opening. Raises ValueError if that is anything else."""
        reader = LiteralReader(text)
        if reader.take(r"\["):
            return reader.whole(reader.items(lambda: self._call(reader, tools), r"\]"))
        calls = [self._call(reader, tools)]
        while not reader.take(r";?\s*\Z"):
            reader.take(";")
            calls.append(self._call(reader, tools))
        return calls

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For a template that leaves calls to the message's content. Each has a name and arguments."""
        written = [self._written(each["name"], each["arguments"]) for each in calls]
        if self.listed:
            return f"{self.opening}[{', '.join(written)}]{self.closing or ''}"
        return "\n".join("\n".join(filter(None, (self.opening, each, self.closing))) for each in written)

    def grammar(self, lark: Lark, tools: Sequence[Tool], *, several: bool) -> str:
        call = lark.rule(" | ".join(f"({self._rule(lark, tool)})" for tool in tools))
        if self.opening is None:
            return call
        opening, closing = lark.token(self.opening), lark.token(self.closing) if self.closing else ""
        if self.listed:
            return f'{opening} " "? "[" {call} {f"(COMMA {call})*" * several} "]" {closing}'
        return f"{opening} {call} {closing}" + f' ("\\n"? {opening} {call} {closing})*' * several

    def _call(self, reader: LiteralReader, tools: Mapping[str, Tool]) -> ToolCall:
        match reader.value():
            case {"name": str(name), "arguments": dict(given)} | {
                "name": str(name),
                "parameters": dict(given),
            }:
                return ToolCall(name, given)
            case {"name": str(name), "arguments": str(text)} if text.lstrip().startswith("{"):
                inner = LiteralReader(text)
                return ToolCall(name, inner.whole(inner.value()))
            case {"name": str(name), **rest} if not rest:
                return ToolCall(name, {})
        raise ValueError("a call has a name and arguments")

    def _written(self, name: str, arguments: Mapping[str, Any]) -> str:
        return json.dumps({"name": name, self.arguments: arguments}, ensure_ascii=False)

    def _rule(self, lark: Lark, tool: Tool) -> str:
        line = "\n" * (self.closing is not None and not self.listed)
        start = f'{line}{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{self.arguments}": '
        return f"{literal(start)} {lark.arguments(tool.parameters)} {literal('}' + line)}"


class MistralCalls(CallFormat):
    """[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}"""

    def _call(self, reader: LiteralReader, tools: Mapping[str, Tool]) -> ToolCall:
        name = reader.expect(NAME)
        reader.expect(r"(\[CALL_ID\]\w*)?\[ARGS\]\s*\{")
        return ToolCall(name, reader.pairs(":", r"\}"))

    def _rule(self, lark: Lark, tool: Tool) -> str:
        named = f"({lark.token('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" if "[CALL_ID]" in self.inner else ""
        arguments = lark.arguments(tool.parameters)
        return f"{literal(tool.name)} {named} {lark.token('[ARGS]')} {arguments}"


class PythonCalls(CallFormat):
    """LFM2's: <|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>"""

    def _call(self, reader: LiteralReader, tools: Mapping[str, Tool]) -> ToolCall:
        if not (name := reader.take(rf"({NAME})\(")):  # it writes JSON when its system prompt says so
            return super()._call(reader, tools)
        return ToolCall(name[1], reader.pairs("=", r"\)"))

    def _written(self, name: str, arguments: Mapping[str, Any]) -> str:
        def value(x: Any) -> str:
            return repr(x) if x is None or isinstance(x, bool) else json.dumps(x, ensure_ascii=False)

        return f"{name}({', '.join(f'{key}={value(each)}' for key, each in arguments.items())})"

    def _rule(self, lark: Lark, tool: Tool) -> str:
        arguments = _each(lark, tool, '", "', lambda key, _, value: f"{literal(f'{key}=')} {value}")
        return f'{literal(f"{tool.name}(")} {arguments} ")"'


class GemmaCalls(CallFormat):
    """<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>"""

    def _call(self, reader: LiteralReader, tools: Mapping[str, Tool]) -> ToolCall:
        name = reader.expect(rf"call:{NAME}\{{")[len("call:") : -1]
        return ToolCall(name, reader.pairs(":", r"\}"))

    def _rule(self, lark: Lark, tool: Tool) -> str:
        def argument(key: str, schema: Any, value: str) -> str:
            if is_free_text(schema):
                quote = lark.token(GEMMA_QUOTE)
                value = f"{quote} {lark.text(schema, without=GEMMA_QUOTE)} {quote}"
            return f"{literal(f'{key}:')} {value}"

        arguments = _each(lark, tool, '","', argument, in_order=True)
        return f'{literal(f"call:{tool.name}{{")} {arguments} "}}"'


class XmlCalls(CallFormat):
    """Qwen3.5's and Qwen3-Coder's. Only the tool's schema tells the string 7 from the number.

    <tool_call>
    <function=weather>
    <parameter=city>
    Oslo
    </parameter>
    </function>
    </tool_call>
    """

    def _call(self, reader: LiteralReader, tools: Mapping[str, Tool]) -> ToolCall:
        name = reader.expect(f"<function={NAME}>")[len("<function=") : -1]
        schemas, arguments = tools[name].parameters.get("properties") if name in tools else None, {}
        while match := reader.take(r"(?s)<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"):
            schema = schemas.get(match[1]) if isinstance(schemas, dict) else None
            arguments[match[1]] = _typed(match[2], schema)
        reader.expect("</function>")
        return ToolCall(name, arguments)

    def _rule(self, lark: Lark, tool: Tool) -> str:
        def argument(key: str, schema: Any, value: str) -> str:
            start, end = literal(f"<parameter={key}>\n"), "\n</parameter>"
            if is_free_text(schema):
                return f'{start} {lark.text(schema, until=end)} "\\n"'
            return f'{start} {value} {literal(end)} "\\n"'

        start, end = literal(f"\n<function={tool.name}>\n"), literal("</function>\n")
        return f"{start} {_each(lark, tool, '', argument)} {end}"


PLAIN = CallFormat(None)
"""What a model is asked to write if its template knows no tools, or no format that is known here."""


def find_format(template: str, tokens: Collection[str]) -> CallFormat:
    """By the source of its chat template, and the tokenizer's added tokens."""
    tagged = ("<tool_call>", "</tool_call>")
    mistral = tuple(each for each in ("[ARGS]", "[CALL_ID]") if each in template)
    for sign, found in (
        ("<function=", XmlCalls(*tagged)),
        ("<tool_call>", CallFormat(*tagged)),
        ("<|tool_call>", GemmaCalls("<|tool_call>", "<tool_call|>", (GEMMA_QUOTE,), ("<|tool_response>",))),
        ("List of tools", PythonCalls("<|tool_call_start|>", "<|tool_call_end|>", listed=True)),
        ("[ARGS]", MistralCalls("[TOOL_CALLS]", inner=mistral)),
        ("[TOOL_CALLS]", CallFormat("[TOOL_CALLS]", listed=True)),
        ("<|tool_call|>", CallFormat("<|tool_call|>", listed=True)),
        ("ipython", CallFormat(None, ends=("<|eom_id|>",), arguments="parameters")),  # Llama 3
    ):
        needed = filter(None, (found.opening, found.closing, *found.inner, *found.ends))
        if sign in template and all(each in tokens for each in needed):
            return found
    return PLAIN


def _each(
    lark: Lark, tool: Tool, between: str, write: Callable[[str, Any, str], str], *, in_order: bool = False
) -> str:
    """A tool's arguments one by one. `write` gets each one's name, schema and rule as a JSON value."""
    found = lark.properties(tool.name, tool.parameters)
    found = sorted(found, key=lambda each: each.name.lower()) if in_order else found
    return lark.some_of([(write(x.name, x.schema, x.value), x.required) for x in found], between)


def _typed(text: str, schema: Any) -> Any:
    words = schema.get("enum") if isinstance(schema, dict) else None
    if is_free_text(schema) or (isinstance(words, list) and text in words):
        return text
    try:
        reader = LiteralReader(text)
        value = reader.whole(reader.value())
    except ValueError:
        return text
    source = json.dumps(schema)
    if value is None and re.search(r'"null"|"nullable": true', source):  # transformers writes the latter
        return None
    kinds = set(re.findall(r'"(string|number|integer|boolean|array|object)"', source))
    return text if kinds == {"string"} and not isinstance(value, str) else value
