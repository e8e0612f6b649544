"""Find a model's smoothing factors, by running its fused graph once on made-up input.

Outlier keys come from the weights, so random tokens show them as text does. The factors are then the
model's, and no prompt, however it is sliced, changes them.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from edgeattn.errors import BadInput, Unsupported
from edgeattn.op import Array, AttentionSpec, Rope, Rotation, reference
from edgeattn.op.smoothing import HORIZON, find_factors
from edgeattn.ort.bridge import Bridge, Sizes
from edgeattn.ort.graph_session import GraphSession
from edgeattn.ort.loading import own_options
from edgeattn.ort.probes import made_up_feeds
from edgeattn.plugin.cores import performance_cores
from edgeattn.program import manifest as names
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Attention, Manifest
from edgeattn.program.smoothing import as_text

_TOKENS = 64
_FEWEST_TOKENS = 8


def calibrated(fused: Fused) -> Fused:
    """With `Manifest.smoothing` filled in."""
    return _calibrated(fused)[0]


def calibrated_if_possible(fused: Fused) -> Fused | None:
    """For any graph. None if it does not run on made-up feeds, or its keys do not come from its weights."""
    try:
        result, telling = _calibrated(fused)
    except (BadInput, Unsupported):
        return None
    return result if telling else None


def _calibrated(fused: Fused) -> tuple[Fused, bool]:
    """And whether the run showed what keys each attention will get."""
    manifest = fused.manifest
    unfused = manifest.generation.unfused if manifest.generation else ()
    options = own_options()
    options.add_session_config_entry("session.disable_prepacking", "1")  # a copy of the weights, for one run
    graph_session, observer = GraphSession(fused, options, performance_cores()), _Observer(manifest)
    feeds = _feeds(manifest) | {names.TICKET: observer.bridge.ticket}
    feeds = {name: each for name, each in feeds.items() if name in graph_session.inputs}
    wanted = [each.present[0] for each in unfused] or [min(graph_session.outputs)]
    outputs = observer.bridge.run(lambda: graph_session.run(wanted, feeds), observer, calls_back=True)

    factors = _shared(manifest, observer.factors)
    factors += [find_factors(None, keys[0].swapaxes(0, 1)) for keys in outputs[: len(unfused)]]
    floats = [each for each in feeds.values() if each.dtype.kind not in "iub"]
    fed = np.concatenate([np.zeros(1), *floats], axis=None, dtype=np.float32, casting="unsafe")
    some = np.array(observer.some_keys)
    telling = observer.fewest >= _FEWEST_TOKENS and not (some.size and np.isin(some, fed).all(axis=1).any())
    return replace(fused, manifest=replace(manifest, smoothing=tuple(map(as_text, factors)))), telling


class _Observer:
    """The bridge's host. It keeps no cache, since the run has no past."""

    def __init__(self, manifest: Manifest) -> None:
        specs = [each.spec("float32") for each in manifest.attentions]
        self.bridge = Bridge(manifest.attentions, specs, len(manifest.caches), asks_for_plans=True)
        self._horizon = min(HORIZON, manifest.context_length or HORIZON)
        self.factors: dict[Attention, Array | None] = {}
        self.fewest = _TOKENS
        """The keys that an attention got."""
        self.some_keys: list[Array] = []
        """A few numbers from each, to tell whether they are simply what was fed."""

    def plan(self, attention: Attention, sizes: Sizes) -> None:
        self.bridge.planned[attention.cache].expect(sizes, keys=sizes.appended, native=False)

    def attend(self, attention: Attention, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        self.fewest = min(self.fewest, len(k))
        self.some_keys.append(np.resize(k[-1:], 16))
        if spec.rotation is not None:
            q, k = spec.rotation.apply(q), spec.rotation.apply(k)
        # A first token is like no other.
        self.factors[attention] = find_factors(q[1:], k[1:], _rope(spec.rotation), self._horizon)
        batch = self.bridge.planned[attention.cache].batch
        q, k, v = (x.reshape(batch, len(x) // batch, *x.shape[1:]).swapaxes(1, 2) for x in (q, k, v))
        return reference.attention(q, k, v, spec).swapaxes(1, 2).reshape(-1, spec.heads, spec.value_dim)


def _rope(rotation: Rotation | None) -> Rope | None:
    """From the angles between neighbouring tokens."""
    if rotation is None or len(rotation.cos) < 2:
        return None
    turns = rotation.cos.astype(np.float64) + 1j * rotation.sin
    angles = np.median(np.abs(np.angle(turns[1:] * turns[:-1].conj())), axis=0)
    return Rope(tuple(np.nan_to_num(angles)), interleaved=rotation.interleaved)


def _feeds(manifest: Manifest) -> dict[str, Array]:
    tokens = min(_TOKENS, manifest.context_length or _TOKENS)
    feeds = made_up_feeds(manifest, {}, tokens)
    own = {names.POSITIONS: [range(tokens)], names.ROWS: [0], names.LENGTH: tokens}
    own |= {names.FIRST_PROMPT: 1, names.REAL_KEYS: [[[[1]]]]}
    own |= {names.SHAPE_OF + name: each.shape for name, each in feeds.items()}
    return feeds | {name: np.array(each, np.int64) for name, each in own.items()}


def _shared(manifest: Manifest, found: dict[Attention, Array | None]) -> list[Array | None]:
    """The branches of a merged decoder keep their keys in one cache, and only one of them has run."""
    groups = defaultdict(list)
    for each in manifest.attentions:
        cache = manifest.caches[each.cache]
        groups[each if cache.kind == "scratch" else (cache.store, each.layer)].append(each)
    factors: dict[Attention, Array | None] = {}
    for group in groups.values():
        alike = len({(each.kv_heads, each.head_dim, each.rope_dim, each.interleaved) for each in group}) == 1
        own = next((found[each] for each in group if each in found), None)
        factors |= dict.fromkeys(group, own if alike else None)
    return [factors[each] for each in manifest.attentions]
