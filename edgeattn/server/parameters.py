"""From a request's body to the arguments of `generate` and `embed`, which check most values themselves."""

import json
import re
from typing import Any, NamedTuple

from edgeattn.errors import BadInput
from edgeattn.op import checks
from edgeattn.server.refusals import Refusal
from edgeattn.text.logprobs import MAX_ALTERNATIVES

MAX_MESSAGES, MAX_INPUTS, MAX_STOPS = 10_000, 2048, 64

_SAME_IN_PYTHON = (
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "stop"),
    *("top_k", "min_p", "repetition_penalty"),  # not OpenAI's
)
_SAME_FOR_CHATS = ("tools", "tool_choice", "parallel_tool_calls", "template_options")
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
"""They change no answer."""
_ONLY = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "store": False, "modalities": ["text"]}
"""Features that we lack, and the value that leaves each off."""
_INSTEAD = {
    "functions": "use tools",
    "function_call": "use tool_choice",
    "reasoning_effort": "give the chat template's own switch in template_options",
    "n": "send a request for each answer",
}
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}


class Question(NamedTuple):
    prompt: Any
    options: dict[str, Any]
    streams: bool
    streams_usage: bool


class Fields:
    """A request's parameters. Each is taken once, and any that is left over is refused."""

    def __init__(self, body: bytes) -> None:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"the body is not valid JSON: {error}", "invalid_json") from None
        if not isinstance(fields, dict):
            raise Refusal(400, "the body must be a JSON object", "invalid_json")
        self._left = {name: value for name, value in fields.items() if value is not None}

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        value = self._left.pop(name, default)
        if value is not default and not isinstance(value, kind):
            wanted = {bool: "true or false", dict: "an object", list: "an array", str: "a string"}[kind]
            raise BadInput(f"{name} must be {wanted}, not {value!r:.50}", about=name)
        return value

    def require(self, name: str, kind: type = object) -> Any:
        if name not in self._left:
            raise Refusal(400, f"{name} is missing", "missing_required_parameter", name)
        return self.take(name, kind)

    def refuse_others(self) -> None:
        for name, value in self._left.items():
            if name not in _LABELS and value != _ONLY.get(name):
                what = f"{name} other than {json.dumps(_ONLY[name])}" if name in _ONLY else f"{name:.50}"
                message = f"the parameter {what} is not supported: {_INSTEAD.get(name, 'leave it out')}"
                raise Refusal(400, message, "unsupported_parameter", name[:50])


def chat_question(fields: Fields) -> Question:
    messages = _at_most(MAX_MESSAGES, "messages", fields.require("messages", list))
    options = {name: fields.take(name) for name in _SAME_FOR_CHATS}
    if (variables := fields.take("chat_template_kwargs", dict)) is not None:  # as other local servers name it
        options["template_options"] = variables
    if (most := fields.take("max_completion_tokens")) is not None:
        options["max_tokens"] = checks.count("max_completion_tokens", most)
    alternatives = checks.count(
        "top_logprobs", fields.take("top_logprobs", default=0), least=0, most=MAX_ALTERNATIVES
    )
    if fields.take("logprobs", bool):
        options["logprobs"] = alternatives
    elif alternatives:
        raise BadInput("top_logprobs needs logprobs to be true", about="top_logprobs")
    options["json_schema"] = _schema(fields.take("response_format", dict, {"type": "text"}))
    return _question(fields, [_message(*each) for each in enumerate(messages, 1)], options)


def completion_question(fields: Fields) -> Question:
    prompt, *others = _texts("prompt", fields.require("prompt"))
    if others:
        raise BadInput("a list of prompts is not supported: send a request for each", about="prompt")
    options = {"max_tokens": fields.take("max_tokens", default=16), "logprobs": fields.take("logprobs")}
    return _question(fields, prompt, options)


def embedding_inputs(fields: Fields, size: int) -> tuple[list[str], bool, str]:
    """The texts, whether to truncate them, and the vectors' encoding."""
    texts = _at_most(MAX_INPUTS, "input", _texts("input", fields.require("input")))
    encoding = checks.one_of(
        "encoding_format", fields.take("encoding_format", str, "float"), ("float", "base64")
    )
    if fields.take("dimensions", default=size) != size:
        raise BadInput(f"dimensions can only be the model's own {size}", about="dimensions")
    truncate = fields.take("truncate", bool, False)
    fields.refuse_others()
    return texts, truncate, encoding


def _question(fields: Fields, prompt: Any, options: dict[str, Any]) -> Question:
    options = {name: fields.take(name) for name in _SAME_IN_PYTHON} | options
    if isinstance(options["stop"], list):
        _at_most(MAX_STOPS, "stop", options["stop"])
    if options["top_p"] == 0:  # OpenAI allows it, and it leaves the likeliest token
        options |= {"top_p": None, "top_k": 1}
    seed = fields.take("seed")
    options["seed"] = seed % 2**64 if type(seed) is int else seed  # OpenAI's is signed
    biases = fields.take("logit_bias", dict, {}).items()
    options["logit_bias"] = {int(key) if re.fullmatch(r"\d{1,9}", key) else key: x for key, x in biases}
    streams = fields.take("stream", bool, False)
    with_usage = bool(fields.take("stream_options", dict, {}).get("include_usage"))
    fields.refuse_others()
    return Question(prompt, options, streams, with_usage)


def _message(number: int, message: Any) -> dict[str, Any]:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise BadInput(f"message {number} needs one of the roles {', '.join(_ROLES)}", about="messages")
    return {**message, "role": _ROLES[role]}


def _schema(response_format: dict[str, Any]) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise BadInput(
        'response_format needs the type "text", "json_object", or "json_schema" with json_schema.schema',
        about="response_format",
    )


def _texts(name: str, value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(each, str) for each in texts):
        raise BadInput(f"{name} must be a string or strings: token ids are not supported", about=name)
    return texts


def _at_most(most: int, name: str, values: list[Any]) -> list[Any]:
    if len(values) > most:
        raise BadInput(f"{name} has {len(values)} items, and the limit is {most}", about=name)
    return values
