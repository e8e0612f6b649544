"""Write a grammar in llguidance's dialect of Lark. Only `token` matches a control token."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from edgeattn.errors import BadInput

# A small model that may write spaces without end often does.
_TERMINALS = r"""
TEXT: /(?s:.+)/
SPACE: /[ \n]{1,4}/
COMMA: /, ?/
"""
_JSON = {"whitespace_pattern": r"[ \t]|\n[ \t]{0,40}"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$id", "$comment"}
_OF_ARGUMENTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


class Property(NamedTuple):
    name: str
    schema: Any
    required: bool
    value: str
    """The rule for it as JSON."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_free_text(schema: Any) -> bool:
    """Whether it is any string, or one of a list, so that it can stand without JSON's quotes and escapes."""
    if not isinstance(schema, dict) or schema.keys() - _NOTES - {"type", "enum"}:
        return False
    words = schema.get("enum", [""])
    are_words = isinstance(words, list) and bool(words) and all(isinstance(each, str) for each in words)
    return schema.get("type") == "string" and are_words


class Lark:
    """Each method gives an expression, to be used in a rule."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._rules: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, _TERMINALS])

    def rule(self, expression: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name

    def token(self, text: str) -> str:
        return f"<[{self._tokens[text]}]>"

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON})}")

    def text(self, schema: Mapping[str, Any], *, until: str = "", without: str = "") -> str:
        """For a schema that `is_free_text`. The text ends with `until`, or does not hold `without`."""
        if "enum" in schema:
            return self.rule(" | ".join(literal(each + until) for each in schema["enum"]))
        if until:
            return self.rule("/(?s:.*)/", f"[suffix={literal(until)}]")
        name = f"T{len(self._rules)}"
        self._rules.append(f"{name}: TEXT & ~(/(?s:.*)/ {literal(without)} /(?s:.*)/)")
        return f"{name}?"

    def arguments(self, parameters: Mapping[str, Any]) -> str:
        """As one JSON object. Where the schema names the arguments, it gets no others."""
        closed = {"additionalProperties": False} if _is_plain(parameters) else {}
        return self.json({"type": "object", **closed, **parameters})

    def properties(self, tool: str, parameters: Mapping[str, Any]) -> list[Property]:
        if not _is_plain(parameters):
            raise BadInput(
                f"this model writes arguments one by one, so a call to {tool} can be enforced only if its "
                "parameters are a list of properties, among which are all the required ones",
                about="tools",
            )
        # A property's schema needs the whole one beside it, for what it refers to.
        moved = json.dumps(parameters).replace('"$ref": "#', '"$ref": "#/$defs/tool')
        found, whole = [], json.loads(moved)
        for name, schema in parameters.get("properties", {}).items():
            pointer = quote(name.replace("~", "~0").replace("/", "~1"))
            value = self.json({"$ref": f"#/$defs/tool/properties/{pointer}", "$defs": {"tool": whole}})
            if (
                isinstance(schema, dict)
                and schema.keys() - _NOTES == {"type"}
                and schema["type"] == "boolean"
            ):
                value = f'({value} | "True" | "False")'
            found.append(Property(name, schema, name in parameters.get("required", ()), value))
        return found

    def some_of(self, items: Sequence[tuple[str, bool]], between: str) -> str:
        """Expressions in order, with `between` them. Each comes with whether it is required."""
        first = rest = '""'
        for expression, required in reversed(items):
            item = self.rule(f"{expression} {rest}")
            first = item if required else self.rule(f"{item} | {first}")
            rest = self.rule(f"{between} {item}" + ("" if required else f" | {rest}"))
        return first


def _is_plain(parameters: Mapping[str, Any]) -> bool:
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    return (
        not parameters.keys() - _NOTES - _OF_ARGUMENTS
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(each, str) and each in properties for each in required)
    )
