"""What `edgeattn inspect` tells of a model: its attentions, its cache, and where it belies its config."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput, Unsupported
from edgeattn.graph import fuse_model
from edgeattn.op import KV_TYPES, STORAGE
from edgeattn.plugin import PageLayout
from edgeattn.program.manifest import Attention, Left, Manifest


@dataclass(frozen=True)
class Inspection:
    fused: tuple[Attention, ...]
    left: tuple[Left, ...]
    cache_bytes_per_token: dict[str, int]
    """For each type of cache. Empty if the model keeps none."""
    context_length: int | None
    warnings: tuple[str, ...]
    obstacle: str | None
    """What keeps a GPU from running the whole model."""
    state_bytes: int = 0
    """What each sequence keeps for the recurrent layers, whatever its length."""


def manifest_of(path: Path) -> Manifest:
    """As the stand-in session fuses the model, unless `load` makes more of it."""
    manifest = fuse_model(path, lowers=True).manifest
    if manifest.obstacle is not None:
        from edgeattn.graph import decoder, source

        with suppress(BadInput, Unsupported), source.refusing(path):  # it need not be a decoder
            other = decoder.fuse(path).manifest
            if other.obstacle is None or (other.generation and other.generation.states):
                return other
    return manifest


def inspect(manifest: Manifest, config: Mapping[str, Any]) -> Inspection:
    """`config` is the model's config.json, or empty."""
    growing = _growing(manifest)
    nbytes: dict[str, int] = {
        kv: sum(_bytes_per_token(each, kv) for each in growing) for kv in KV_TYPES if growing
    }
    warnings = contradictions(manifest, config)
    states = manifest.generation.states if manifest.generation else ()
    state_bytes = sum(4 * math.prod(each.shape) for each in states)
    context, obstacle = manifest.context_length, manifest.obstacle
    return Inspection(manifest.attentions, manifest.left, nbytes, context, warnings, obstacle, state_bytes)


def contradictions(manifest: Manifest, config: Mapping[str, Any]) -> tuple[str, ...]:
    """A sentence for each field of config.json that changes results, and that the graph does not follow."""
    if isinstance(inner := config.get("text_config"), Mapping):
        config = inner
    layers = _growing(manifest) or [each for each in manifest.attentions if each.causal]
    return tuple(_contradictions(manifest, layers, config)) if layers and not manifest.left else ()


def describe(attention: Attention) -> str:
    value_dim = f", values of {attention.value_dim}" if attention.value_dim != attention.head_dim else ""
    parts = [
        f"{attention.heads}/{attention.kv_heads} heads of {attention.head_dim}{value_dim}",
        f"scale {attention.scale:.4g}",
        attention.causal and "causal",
        attention.window and f"window {attention.window}",
        attention.softcap and f"softcap {attention.softcap:.4g}",
        attention.sinks and "sinks",
        attention.rope_dim and f"RoPE on {attention.rope_dim}{' interleaved' * attention.interleaved}",
        {"padding": "padding", "tensor": "mask tensor"}.get(attention.mask),
        (attention.past or attention.present) and "cached",
        attention.shared and "shares an earlier layer's keys",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def _growing(manifest: Manifest) -> list[Attention]:
    return [
        each
        for each in manifest.attentions
        if not each.shared
        and (manifest.generation or manifest.caches[each.cache].kind in ("growing", "packed"))
    ]


def _bytes_per_token(attention: Attention, kv: Any) -> int:
    layout = PageLayout(1, attention.kv_heads, attention.head_dim, attention.value_dim, kv)
    record = layout.aged_record if STORAGE[kv].ages else layout.record  # as nearly all of a long cache is
    return math.ceil(record.itemsize * layout.kv_heads / layout.page_size)


def _contradictions(
    manifest: Manifest, layers: Sequence[Attention], config: Mapping[str, Any]
) -> Iterator[str]:
    def number(key: str) -> float | None:
        try:
            value = float(config[key])
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        return value if 0 < value < math.inf else None

    def differs(key: str, name: str, found: Sequence[float | None], wanted: float | None) -> Iterator[str]:
        if wanted is not None and not any(
            each and math.isclose(each, wanted, rel_tol=1e-2) for each in found
        ):
            has = next((f"{name} {each:.4g}" for each in found if each), f"no {name}")
            yield f"config.json has {key}={config[key]}, but the graph has {has}"

    for key, name in (
        ("num_attention_heads", "heads"),
        ("num_key_value_heads", "kv_heads"),
        ("attn_logit_softcapping", "softcap"),
    ):
        # Keys that the graph repeats for each head before its cache are the same attention.
        if name != "kv_heads" or any(each.kv_heads != each.heads for each in layers):
            yield from differs(key, name, [getattr(each, name) for each in layers], number(key))
    if scalar := number("query_pre_attn_scalar"):
        yield from differs("query_pre_attn_scalar", "scale", [each.scale for each in layers], scalar**-0.5)

    window, kinds = number("sliding_window"), config.get("layer_types")
    if isinstance(kinds, list):
        slides = "sliding_attention" in kinds
    else:  # Qwen's first `max_window_layers` see every token
        slides = config.get("use_sliding_window", True) and (number("max_window_layers") or 0) < len(layers)
    bites = window is not None and window < (number("max_position_embeddings") or math.inf)
    if slides and bites and all(each.mask != "tensor" for each in layers):
        yield from differs("sliding_window", "window", [each.window for each in layers], window)

    rope = config.get("rope_scaling") or config.get("rope_parameters")
    switches = layers[0].rope_switches or (manifest.generation and manifest.generation.rope_switch)
    if isinstance(rope, Mapping) and "long_factor" in rope and layers[0].rope_dim and not switches:
        key = "original_max_position_embeddings"
        yield (
            f"config.json switches RoPE to its long factors past {rope.get(key, config.get(key))} tokens, "
            "but the graph has one set of factors for every length"
        )
