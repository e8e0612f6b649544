"""Made-up feeds for a model that is known only by its inputs."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn.op import Array
from edgeattn.ort.feeds import numpy_type
from edgeattn.program.manifest import ATTENTION_MASK, INPUT_IDS, LOGITS_TO_KEEP, POSITION_IDS, Manifest, Port

_LOW_IDS = 100  # every vocabulary has so many
_STATE = re.compile("^(past|present)(_key_values?|_kv)?")  # what follows is the same in both names


class Probe:
    """One session's way through a sequence of one row, with its presents going back in as the past."""

    def __init__(self, session: Any, manifest: Manifest, config: Mapping[str, Any], tokens: int) -> None:
        self._session, self._manifest = session, manifest
        self._ids = np.empty((1, 0), np.int64)
        self._feeds = made_up_feeds(manifest, config, tokens)
        self._lists_tokens = {port.name for port in manifest.inputs if _lists_tokens(port)}
        self.has_past = any(name.startswith("past") for name in self._feeds)

    def step(self, ids: Array | None) -> dict[str, Array]:
        """The outputs but for the presents. With no `ids`, of the made-up feeds as they are."""
        if ids is not None:
            self._advance(ids)
        names = [port.name for port in self._manifest.outputs]
        outputs = dict(zip(names, self._session.run(None, self._feeds), strict=True))
        pasts = {_STATE.sub("", name): name for name in self._feeds if name.startswith("past")}
        for name in names:
            if name.startswith("present") and len(present := outputs.pop(name)):
                self._feeds.update({pasts[key]: present for key in [_STATE.sub("", name)] if key in pasts})
        return outputs

    def _advance(self, ids: Array) -> None:
        seen = self._ids.shape[1]
        self._ids = np.concatenate([self._ids, ids[None]], axis=1)
        positions = np.arange(seen if self.has_past else 0, self._ids.shape[1])
        known = {
            INPUT_IDS: self._ids[:, positions],
            ATTENTION_MASK: np.ones_like(self._ids),
            POSITION_IDS: positions[None],
            "cache_position": positions,
            "use_cache_branch": np.array([seen > 0]),
        }
        if (rows := self._feeds.get(POSITION_IDS)) is not None and rows.ndim == 3:  # time, height and width
            known[POSITION_IDS] = np.tile(positions, (len(rows), 1, 1))
        known |= {x: np.arange(len(positions)) for x in self._lists_tokens}
        self._feeds.update(
            {name: x.astype(self._feeds[name].dtype) for name, x in known.items() if name in self._feeds}
        )


def made_up_feeds(manifest: Manifest, config: Mapping[str, Any], tokens: int) -> dict[str, Array]:
    """For one row of that many tokens, with no past."""
    rng = np.random.default_rng(0)
    return {port.name: _made_up(port, manifest, config, tokens, rng) for port in manifest.inputs}


def _made_up(port: Port, manifest: Manifest, config: Mapping[str, Any], tokens: int, rng: Any) -> Array:
    dtype = numpy_type(port.type)
    if dtype is None or port.shape is None:
        raise Unsupported(f"there is no telling what the input {port.name!r} should hold")
    usual = _usual_sizes(port, manifest, config, tokens)
    shape = [
        size if isinstance(size, int) and size >= 0 else usual.get(axis, tokens)
        for axis, size in enumerate(port.shape)
    ]
    if "mask" in port.name:
        return np.full(shape, dtype.kind in "iu" or port.name == ATTENTION_MASK, dtype)
    if port.name.endswith(INPUT_IDS):
        return rng.integers(manifest.vocabulary or _LOW_IDS, size=shape).astype(dtype)  # type: ignore[no-any-return]
    if port.name in (POSITION_IDS, "cache_position") or _lists_tokens(port):
        return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape).copy()
    is_zero = dtype.kind in "iub" or (port.name.startswith("past") and "encoder" not in port.name)
    return np.zeros(shape, dtype) if is_zero else rng.standard_normal(shape).astype(dtype)


def _lists_tokens(port: Port) -> bool:
    """The other way to say which logits to keep is a count, where 0 means all."""
    return port.name in LOGITS_TO_KEEP and port.shape not in ((), (1,))


def _usual_sizes(port: Port, manifest: Manifest, config: Mapping[str, Any], tokens: int) -> dict[int, int]:
    sizes: dict[int, Any] = {0: 1}
    if port.name.startswith("past"):
        sizes[2] = tokens if "encoder" in port.name else 0
        for each in manifest.attentions:
            if port.name in (each.past or ()):
                sizes.update({1: each.kv_heads, 3: each.head_dim})
                sizes[2] = each.window if each.evicts else sizes[2]
    elif port.name == POSITION_IDS and len(port.shape or ()) == 3:
        sizes = {0: 3, 1: 1}
    elif port.name == "pixel_values":
        side = config.get("image_size", 224)
        sizes.update({1: config.get("num_channels", 3), 2: side, 3: side})
    elif port.name == "input_features":
        sizes.update({1: config.get("num_mel_bins", 80), 2: 2 * config.get("max_source_positions", 1500)})
    return {axis: size for axis, size in sizes.items() if isinstance(size, int)}
