"""Rotary position embeddings: each pair of channels' frequency, and the tables that the graph holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from edgeattn.errors import BadInput, Unsupported
from edgeattn_models.context import scaled_context
from edgeattn_models.rope_parameters import FULL, SLIDING, has_rope_by_layer, rope_parameters
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Floats, Tensor

_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_LONGEST_CONTEXT = 1 << 24  # float32 counts positions exactly up to here


@dataclass(frozen=True)
class RopeConfig:
    frequencies: tuple[float, ...]
    """Radians per token."""
    amplitude: float = 1.0
    switch: "tuple[int, RopeConfig] | None" = None
    """A length, and the RoPE for all tokens of a longer sequence."""
    distance: int = 0
    """Channel i of a head is paired with channel i + distance."""
    context: int = 0

    @property
    def padded_pairs(self) -> int:
        """onnxruntime turns them eight at a time."""
        return len(self.frequencies) + -len(self.frequencies) % 8

    def table(self, wave: Callable[[Floats], Floats], positions: int) -> Tensor:
        """`wave` (cos or sin) of every angle: (positions, padded_pairs). The added pairs stand still."""
        added = self.padded_pairs - len(self.frequencies)
        frequencies = np.pad(np.array(self.frequencies, np.float32), (0, added))

        def rows() -> Iterator[Floats]:
            for start in range(0, positions, 4096):
                # Angles are rounded to float32, as they were when the model was trained.
                steps = np.arange(start, min(start + 4096, positions), dtype=np.float32)
                yield wave(np.outer(steps, frequencies)) * np.float32(self.amplitude)

        return Tensor(wave.__name__, (positions, self.padded_pairs), rows)


def read_rope(config: JsonObject, layer_type: str, head_dim: int, *, partial: bool) -> RopeConfig | None:
    """None if no channel turns. `partial` tells whether the family can turn a part of each head."""
    length = config.count("max_position_embeddings", most=_LONGEST_CONTEXT)
    if (context := scaled_context(config.values, length)) > _LONGEST_CONTEXT:
        raise BadInput(
            f"{config.path} scales RoPE to {context} tokens, and the limit is {_LONGEST_CONTEXT}: "
            "lower its factor"
        )
    settings = rope_settings(config, layer_type)
    kind = settings.values["rope_type"]
    if not isinstance(kind, str) or kind not in _KINDS:
        raise Unsupported(
            f"{settings.path} has the rope_type {kind!r:.60}, and edgeattn converts {', '.join(_KINDS)}: "
            "export the model to ONNX and name that file"
        )
    if (share := settings.number(_PARTIAL, 1)) > 1:
        raise settings.error(_PARTIAL, "at most 1")
    size = head_dim if kind == "proportional" else int(head_dim * share)
    if size != head_dim and not partial:
        raise Unsupported(
            f"{settings.path} has a {_PARTIAL}, so it rotates only part of each head: "
            "export the model to ONNX instead"
        )
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size or 1)
    periods = (settings.number("rope_theta") ** exponents.astype(np.float64)).astype(np.float32)
    rope = _KINDS[kind][0](settings, np.float32(1) / periods, length)
    return replace(rope, distance=len(periods), context=context) if rope.frequencies else None


def rope_settings(config: JsonObject, layer_type: str = FULL) -> JsonObject:
    scaling, parameters = config.section("rope_scaling"), config.section("rope_parameters")
    values = rope_parameters(config.values, layer_type)
    if has_rope_by_layer(config.values):
        parameters.section(layer_type)
        values["truncate"] = parameters.values.get("truncate")  # transformers looks only there
    elif {FULL, SLIDING} & values.keys():
        key = "rope_scaling" if scaling.values else "rope_parameters"
        raise config.error(key, "one set of parameters, which this architecture uses in every layer")
    return JsonObject(values, config.path)


def applied_parameters(kind: str) -> tuple[str, ...]:
    return ("rope_type", "rope_theta", _PARTIAL, _ORIGINAL, *_KINDS[kind][1].split())


def _default(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    return RopeConfig(tuple(frequencies.tolist()))


def _linear(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    return RopeConfig(_slowed(frequencies, settings.number("factor"), kept=0))


def _proportional(settings: JsonObject, frequencies: Floats, length: int) -> RopeConfig:
    turning = frequencies[: int(settings.number(_PARTIAL, 1) * len(frequencies))]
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
