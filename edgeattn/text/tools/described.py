"""The tools that a caller offers, and the calls that come back, as OpenAI's API has them."""

import json
import re
import secrets
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from edgeattn.errors import BadInput
from edgeattn.text.reading import checked_json

MAX_TOOLS = 128
ID_LENGTH = 9  # Mistral's templates take no other
NAME = r"[\w.-]+"


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]
    """A JSON schema."""
    strict: bool
    described: dict[str, Any]
    """As a chat template takes it."""


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=_new_id)

    def as_json(self) -> dict[str, Any]:
        """As a message holds it."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


def checked_tools(name: str, value: Any) -> tuple[Tool, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_TOOLS:
        raise BadInput(f"{name} must be a list of at most {MAX_TOOLS} tools", about=name)
    tools: dict[str, Tool] = {}
    for number, each in enumerate(checked_json(name, value), 1):
        function = _function(f"tool {number}", each, name)
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise BadInput(f"the parameters of tool {number} must be the schema of an object", about=name)
        if function["name"] in tools:
            raise BadInput(f"two tools are named {function['name']}: rename one", about=name)
        # Templates fail on a tool that lacks a description or parameters.
        function["description"], function["parameters"] = function.get("description") or "", parameters
        strict, described = bool(function.pop("strict", False)), {"type": "function", "function": function}
        tools[function["name"]] = Tool(function["name"], parameters, strict, described)
    return tuple(tools.values())


def checked_choice(name: str, value: Any) -> str | tuple[str]:
    """One of three words, or the name of the one tool to call."""
    if isinstance(value, Mapping):
        return (_function(name, value, name)["name"],)
    if not isinstance(value, str) or value not in ("auto", "none", "required"):
        raise BadInput(
            f"{name} is 'auto', 'none', 'required' or {{'name': ...}}, not {value!r:.50}", about=name
        )
    return value


def checked_calls(where: str, value: Any) -> list[dict[str, Any]]:
    """Those of a message. OpenAI's API has the arguments as a string, and templates want an object."""
    if not isinstance(value, list | tuple):
        raise BadInput(f"the tool_calls of {where} must be a list, not {type(value).__name__}")
    calls = []
    for each in value:
        call = each.as_json() if isinstance(each, ToolCall) else each
        function = _function(f"a tool call of {where}", call)
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, Mapping):
            raise BadInput(f"the arguments of {function['name']} in {where} are not a JSON object")
        own = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append(own if call.get("id") is None else {"id": str(call["id"]), **own})
    checked: list[dict[str, Any]] = checked_json(f"the tool_calls of {where}", calls)
    return checked


def _function(what: str, value: Any, about: str | None = None) -> dict[str, Any]:
    """{"type": "function", "function": {...}}, or just its inner part."""
    if isinstance(value, Mapping) and (kind := value.get("type", "function")) != "function":
        raise BadInput(f"{what} has the type {kind!r:.50}, and only functions are supported", about=about)
    function = value.get("function", value) if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise BadInput(f"{what} has no name: write {{'name': ..., ...}}", about=about)
    if not re.fullmatch(NAME, name):
        raise BadInput(f"{what} is named {name!r:.50}: use letters, digits, _, . and -", about=about)
    return {key: each for key, each in function.items() if key != "type"}
