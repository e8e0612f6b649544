"""The options of `generate`, `generate_batch` and `send`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from edgeattn.errors import BadInput
from edgeattn.op import checks


class Options(TypedDict, total=False):
    """One that is left out, or None, takes the model's own default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_tokens: Sequence[int] | None


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_tokens: frozenset[int] = frozenset()


def settle(options: Mapping[str, Any], defaults: Mapping[str, Any], stop_tokens: Iterable[int]) -> Settings:
    """Check `options`, and fill in the model's `defaults` and `stop_tokens`."""
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise BadInput(f"there is no option {unknown[0]}: choose from {', '.join(Options.__annotations__)}")
    given = {key: value for key, value in options.items() if value is not None}
    # Whoever asks for top-k or top-p wants sampling, even from a model whose default is greedy.
    values = {"temperature": float("top_k" in given or "top_p" in given), **defaults, **given}

    temperature = checks.number("temperature", values["temperature"])
    top_p = checks.number("top_p", values.get("top_p", 1))
    penalty = checks.number("repetition_penalty", values.get("repetition_penalty", 1))
    if temperature < 0:
        raise BadInput(
            f"temperature is {temperature}, but must be positive, or 0 for the likeliest token",
            about="temperature",
        )
    if not 0 < top_p <= 1:
        raise BadInput(f"top_p is {top_p}, but must be above 0 and at most 1", about="top_p")
    if not 1e-3 <= penalty <= 1e3:
        raise BadInput(
            f"repetition_penalty is {penalty}, but must lie between 0.001 and 1000 (1 for none)",
            about="repetition_penalty",
        )
    stop = _listed(values.get("stop", ()))
    if not all(isinstance(each, str) and each for each in stop):
        raise BadInput(f"stop takes strings that are not empty, not {values['stop']!r}", about="stop")
    more_stops = (
        checks.count("a stop token", each, least=0) for each in _listed(values.get("stop_tokens", ()))
    )
    return Settings(
        checks.count("max_tokens", values["max_tokens"]) if "max_tokens" in values else None,
        temperature,
        checks.count("top_k", values.get("top_k", 0), least=0),
        top_p,
        penalty,
        checks.count("seed", values["seed"], least=0, most=2**64 - 1) if "seed" in values else None,
        stop,
        frozenset((*stop_tokens, *more_stops)),
    )


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)
