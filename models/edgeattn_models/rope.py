"""Rotary position embeddings: each pair of channels' frequency, and the tables that the graph holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Floats

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class RopeConfig:
    frequencies: tuple[float, ...]
    """Radians per token."""
    amplitude: float = 1.0
    switch: "tuple[int, RopeConfig] | None" = None
    """A length, and the RoPE for all tokens of a longer sequence."""

    def table(self, wave: Callable[[Floats], Floats], positions: int, pairs: int) -> Iterator[Floats]:
        """`wave` (cos or sin) of every angle: (positions, pairs), in pieces. Added pairs stand still."""
        frequencies = np.pad(np.array(self.frequencies, np.float32), (0, pairs - len(self.frequencies)))
        for start in range(0, positions, 4096):
            # Angles are rounded to float32, as they were when the model was trained.
            angles = np.outer(np.arange(start, min(start + 4096, positions), dtype=np.float32), frequencies)
            yield wave(angles) * np.float32(self.amplitude)


def read_rope(settings: JsonObject, head_dim: int, length: int) -> RopeConfig:
    """`settings` are RoPE's parameters, and `length` is the config's max_position_embeddings."""
    kind = settings.values["rope_type"]
    if not isinstance(kind, str) or kind not in _KINDS:
        raise Unsupported(
            f"{settings.path} has the rope_type {kind!r:.60}, and edgeattn converts {', '.join(_KINDS)}: "
            "export the model to ONNX and name that file"
        )
    if kind != "proportional" and settings.number("partial_rotary_factor", 1) != 1:
        raise Unsupported(
            f"{settings.path} has a partial_rotary_factor, so it rotates only part of each head: "
            "export the model to ONNX instead"
        )
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = (settings.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    return _KINDS[kind][0](settings, np.float32(1) / periods, length)


def applied_parameters(kind: str) -> tuple[str, ...]:
    return ("rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL, *_KINDS[kind][1].split())


def _default(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    return RopeConfig(tuple(frequencies.tolist()))


def _linear(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    return RopeConfig(_slowed(frequencies, settings.number("factor"), kept=0))


def _proportional(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    if (share := settings.number("partial_rotary_factor", 1)) > 1:
        raise settings.error("partial_rotary_factor", "at most 1")
    turning = frequencies[: int(share * len(frequencies))]
    return RopeConfig(_slowed(turning, settings.number("factor", 1), kept=0))


def _llama3(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    turns = frequencies * (settings.count(_ORIGINAL, length) / math.tau)
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    kept = _ramp(turns, low, high) if low < high else (turns > low).astype(np.float32)
    return RopeConfig(_slowed(frequencies, settings.number("factor"), kept))


def _yarn(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    def pair_that_makes(key: str, turns: float) -> float:
        return pairs * math.log(original / ((settings.optional(key) or turns) * math.tau), theta)

    pairs, original, theta = (
        len(frequencies),
        settings.count(_ORIGINAL, length),
        settings.number("rope_theta"),
    )
    if theta <= 1:
        raise settings.error("rope_theta", "a number above 1")
    first, last = pair_that_makes("beta_fast", 32), pair_that_makes("beta_slow", 1)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    kept = 1 - _ramp(np.arange(pairs, dtype=np.float32), max(first, 0), min(last, 2 * pairs - 1))

    factor = settings.number("factor", length / original)
    growth = 0.1 * math.log(max(factor, 1))
    over, under = settings.optional("mscale"), settings.optional("mscale_all_dim")
    usual = (1 + growth * over) / (1 + growth * under) if over and under else 1 + growth
    return RopeConfig(_slowed(frequencies, factor, kept), settings.number("attention_factor", usual))


def _longrope(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    original = settings.count(_ORIGINAL, length, least=2)
    usual = math.sqrt(1 + math.log(max(settings.number("factor", length / original), 1), original))
    amplitude = settings.number("attention_factor", usual)
    short, long = (
        _slowed(frequencies, np.array(settings.numbers(key, len(frequencies)), np.float32), kept=0)
        for key in ("short_factor", "long_factor")
    )
    return RopeConfig(short, amplitude, (original, RopeConfig(long, amplitude)))


def _slowed(frequencies: Floats, factor: float | Floats, kept: float | Floats) -> tuple[float, ...]:
    """Every scaling slows frequencies by a factor. They differ in how much of each original they keep."""
    return tuple((frequencies * kept + frequencies / factor * (1 - kept)).tolist())


def _ramp(values: Floats, low: float, high: float) -> Floats:
    return np.clip((values - low) / (high - low or 1e-3), 0, 1).astype(np.float32)


# Each rope_type, with the parameters that are its own.
_KINDS: dict[str, tuple[Callable[[JsonObject, Floats, int], RopeConfig], str]] = {
    "default": (_default, ""),
    "dynamic": (_default, "factor"),  # which starts to scale only beyond the context
    "linear": (_linear, "factor"),
    "llama3": (_llama3, "factor low_freq_factor high_freq_factor"),
    "longrope": (_longrope, "factor attention_factor short_factor long_factor"),
    "proportional": (_proportional, "factor"),
    "yarn": (_yarn, "factor attention_factor beta_fast beta_slow mscale mscale_all_dim truncate"),
}
