"""The options of `generate`, `generate_batch` and `send`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypedDict

from edgeattn.errors import BadInput
from edgeattn.op import checks
from edgeattn.text.logprobs import MAX_ALTERNATIVES
from edgeattn.text.reading import checked_json
from edgeattn.text.template import Variables
from edgeattn.text.tools.described import Tool, checked_choice, checked_tools


class Options(TypedDict, total=False):
    """One that is left out, or None, takes the model's own default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    template_options: Mapping[str, Any] | None
    speculate: bool | None


SAMPLING = frozenset({"temperature", "top_k", "top_p", "min_p"})
"""Whoever gives one of these wants sampling, even from a model whose default is greedy."""


class Bias(NamedTuple):
    tokens: tuple[int, ...]
    bias: float
    """Added to the last token's logit, where the others have just come."""


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: str | tuple[str] = "auto"
    """A word, or the name of the one tool to call."""
    parallel_tool_calls: bool = True
    template_options: Variables | None = None
    speculate: bool | None = None
    """None does where it cannot change the answer."""

    # Only a model's generation config sets these.
    biases: tuple[Bias, ...] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()

    @property
    def callable_tools(self) -> dict[str, Tool]:
        choice = self.tool_choice
        return {x.name: x for x in self.tools if choice in ("auto", "required", (x.name,))}

    @property
    def variables(self) -> Variables:
        """For the chat template."""
        tools = {"tools": [each.described for each in self.tools]} if self.callable_tools else {}
        return {**(self.template_options or {}), **tools}


def settle(options: Mapping[str, Any], defaults: Mapping[str, Any], stop_tokens: Iterable[int]) -> Settings:
    """Check `options`, and fill in the model's `defaults`. Its stops count beside the caller's."""
    if unknown := sorted(options.keys() - CHECKS.keys()):
        raise BadInput(f"there is no option {unknown[0]}: choose from {', '.join(CHECKS)}")
    given = {name: CHECKS[name](name, value) for name, value in options.items() if value is not None}
    values = {"temperature": 1.0 if given.keys() & SAMPLING else 0.0, **defaults, **given}
    values["stop"] = (*defaults.get("stop", ()), *given.get("stop", ()))
    values["stop_tokens"] = frozenset((*stop_tokens, *given.get("stop_tokens", ())))
    settings = Settings(**values)
    if settings.tool_choice not in ("auto", "none") and not settings.callable_tools:
        wanted = "a call" if settings.tool_choice == "required" else settings.tool_choice[0]
        raise BadInput(f"tool_choice asks for {wanted}, but tools has no such tool", about="tool_choice")
    return settings


def _number(allowed: Callable[[float], bool], must: str, name: str, value: Any) -> float:
    if not allowed(number := checks.number(name, value)):
        raise BadInput(f"{name} is {number}, but must {must}", about=name)
    return number


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = _listed(value)
    if not all(isinstance(each, str) and each for each in strings):
        raise BadInput(f"{name} takes strings that are not empty, not {value!r}", about=name)
    return strings


def _stop_tokens(name: str, value: Any) -> list[int]:
    return [checks.count("a stop token", each, least=0) for each in _listed(value)]


def _logit_bias(name: str, value: Any) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping):
        raise BadInput(f"{name} maps token ids to numbers, and is no {type(value).__name__}", about=name)
    bias = partial(_number, lambda x: -100 <= x <= 100, "lie between -100 and 100", name)
    return tuple((checks.count(f"a token of {name}", key, least=0), bias(x)) for key, x in value.items())


def _object(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise BadInput(f"{name} must be a dict, not {type(value).__name__}", about=name)
    return checked_json(name, value)


def _template_options(name: str, value: Any) -> Any:
    options = _object(name, value)
    if taken := sorted(options.keys() & {"messages", "tools", "add_generation_prompt"}):
        raise BadInput(f"{name} cannot set {taken[0]}, which follows from the prompt", about=name)
    return options


def _listed(value: Any) -> tuple[Any, ...]:
    return (
        tuple(value)
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
        else (value,)
    )


CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": checks.count,
    "temperature": partial(_number, lambda t: t >= 0, "be positive, or 0 for the likeliest token"),
    "top_k": partial(checks.count, least=0),
    "top_p": partial(_number, lambda p: 0 < p <= 1, "be above 0 and at most 1"),
    "min_p": partial(_number, lambda p: 0 <= p <= 1, "lie between 0 and 1"),
    "repetition_penalty": partial(
        _number, lambda penalty: 1e-3 <= penalty <= 1e3, "lie between 0.001 and 1000 (1 for none)"
    ),
    "seed": partial(checks.count, least=0, most=2**64 - 1),
    "stop": _strings,
    "stop_tokens": _stop_tokens,
    "presence_penalty": partial(_number, lambda penalty: -2 <= penalty <= 2, "lie between -2 and 2"),
    "frequency_penalty": partial(_number, lambda penalty: -2 <= penalty <= 2, "lie between -2 and 2"),
    "logit_bias": _logit_bias,
    "logprobs": partial(checks.count, least=0, most=MAX_ALTERNATIVES),
    "json_schema": _object,
    "tools": checked_tools,
    "tool_choice": checked_choice,
    "parallel_tool_calls": checks.flag,
    "template_options": _template_options,
    "speculate": checks.flag,
}
"""For each option, what takes a name to blame and a value, and gives the value as `Settings` holds it."""
