"""Rotary position embeddings: each pair of channels' frequency, and the tables that the graph holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn_models.settings import Settings
from edgeattn_models.tensor import Floats


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per token."""
    amplitude: float

    def table(self, wave: Callable[[Floats], Floats], positions: int, pairs: int) -> Iterator[Floats]:
        """`wave` (cos or sin) of every angle: (positions, pairs), in pieces. Added pairs stand still."""
        frequencies = np.pad(np.array(self.frequencies, np.float32), (0, pairs - len(self.frequencies)))
        for start in range(0, positions, 4096):
            # Angles are rounded to float32, as they were when the model was trained.
            angles = np.outer(np.arange(start, min(start + 4096, positions), dtype=np.float32), frequencies)
            yield wave(angles) * np.float32(self.amplitude)


def read_rope(settings: Settings, head_dim: int) -> Rope:
    if settings.number("partial_rotary_factor", 1) != 1:
        raise Unsupported(f"{settings.path} rotates only part of each head: export the model to ONNX instead")
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    frequencies: Floats = np.float32(1) / (
        settings.number("rope_theta") ** exponents.astype(np.float64)
    ).astype(np.float32)
    kind = settings.values.get("rope_type") or settings.values.get("type") or "default"
    if kind in ("default", "dynamic"):  # dynamic scaling starts only beyond the model's context
        return Rope(tuple(frequencies.tolist()), 1.0)
    if kind == "linear":
        kept, amplitude = np.zeros_like(frequencies), 1.0
    elif kind == "llama3":
        kept, amplitude = _llama3_kept(settings, frequencies), 1.0
    elif kind == "yarn":
        kept, amplitude = _yarn_kept(settings, head_dim), _yarn_amplitude(settings)
    else:
        raise Unsupported(
            f"{settings.path} scales RoPE by {kind!r}, and edgeattn converts linear, dynamic, llama3 and "
            "yarn: export the model to ONNX and name that file"
        )
    # Every scaling slows frequencies by `factor`. They differ in how much of each original they keep.
    scaled = frequencies * kept + frequencies / settings.number("factor") * (1 - kept)
    return Rope(tuple(scaled.tolist()), amplitude)


def _original_context(settings: Settings) -> int:
    return settings.count("original_max_position_embeddings", settings.count("max_position_embeddings"))


def _llama3_kept(settings: Settings, frequencies: Floats) -> Floats:
    turns = frequencies * (_original_context(settings) / math.tau)
    return _ramp(turns, settings.number("low_freq_factor"), settings.number("high_freq_factor"))


def _yarn_kept(settings: Settings, head_dim: int) -> Floats:
    def pair_that_makes(turns: float) -> float:
        return head_dim / 2 * math.log(_original_context(settings) / (turns * math.tau), theta)

    theta = settings.number("rope_theta")
    if theta <= 1:
        raise settings.error("rope_theta", "a number above 1")
    first = pair_that_makes(settings.number("beta_fast", 32))
    last = pair_that_makes(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return 1 - _ramp(np.arange(head_dim // 2, dtype=np.float32), max(first, 0), min(last, head_dim - 1))


def _yarn_amplitude(settings: Settings) -> float:
    growth = 0.1 * math.log(max(settings.number("factor"), 1))
    over, under = settings.optional("mscale"), settings.optional("mscale_all_dim")
    usual = (1 + growth * over) / (1 + growth * under) if over and under else 1 + growth
    return settings.number("attention_factor", usual)


def _ramp(values: Floats, low: float, high: float) -> Floats:
    return np.clip((values - low) / (high - low or 1e-3), 0, 1).astype(np.float32)
