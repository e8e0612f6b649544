"""The options of `generate`, `generate_batch` and `send`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypedDict

from edgeattn.errors import BadInput
from edgeattn.op import checks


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

    # Only a model's generation config sets these.
    biases: tuple[Bias, ...] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()


def settle(options: Mapping[str, Any], defaults: Mapping[str, Any], stop_tokens: Iterable[int]) -> Settings:
    """Check `options`, and fill in the model's `defaults`. Its stops count beside the caller's."""
    if unknown := sorted(options.keys() - CHECKS.keys()):
        raise BadInput(f"there is no option {unknown[0]}: choose from {', '.join(CHECKS)}")
    given = {name: CHECKS[name](name, value) for name, value in options.items() if value is not None}
    values = {"temperature": 1.0 if given.keys() & SAMPLING else 0.0, **defaults, **given}
    values["stop"] = (*defaults.get("stop", ()), *given.get("stop", ()))
    values["stop_tokens"] = frozenset((*stop_tokens, *given.get("stop_tokens", ())))
    return Settings(**values)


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


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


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
}
"""For each option, what takes a name to blame and a value, and gives the value as `Settings` holds it."""
