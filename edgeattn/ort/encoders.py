"""Text encoders that need onnxruntime, for their masks or for the whole graph. A step's texts are padded."""

from collections.abc import Sequence

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn.op import Array, AttentionSpec
from edgeattn.ort.bridge import Bridge, Planned, Sizes
from edgeattn.ort.caches import ScratchPages
from edgeattn.ort.graph_session import GraphSession
from edgeattn.ort.host_graphs import SessionProgram
from edgeattn.ort.loading import own_options
from edgeattn.plugin import HostAllocator
from edgeattn.plugin.choice import Choice
from edgeattn.plugin.compiled import Stepping
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import ATTENTION_MASK, INPUT_IDS, POSITION_IDS, TICKET, Attention, Manifest

_TOKEN_TYPES = "token_type_ids"
_DTYPES = {
    "tensor(int64)": np.int64,
    "tensor(int32)": np.int32,
    "tensor(bool)": bool,
    "tensor(float)": np.float32,
}


def check_inputs(manifest: Manifest) -> None:
    again = "export it for feature extraction, with dynamic axes and no past"
    for port in manifest.inputs:
        if (
            port.name not in (INPUT_IDS, ATTENTION_MASK, POSITION_IDS, _TOKEN_TYPES)
            or port.type not in _DTYPES
        ):
            raise Unsupported(f"the model needs the input {port.name!r}, which a text does not give: {again}")
        if any(isinstance(size, int) and size >= 0 for size in port.shape or ()):
            raise Unsupported(f"the model fixes the shape of {port.name} at {port.shape}: {again}")
    if any(each.kind != "scratch" for each in manifest.caches):
        raise Unsupported(f"the model keeps keys and values, as a language model does: {again}")


class _Padded:
    """An EncoderExecutor, but for the step itself."""

    def __init__(self, manifest: Manifest, output: str) -> None:
        self._dtypes, self._output = {each.name: _DTYPES[each.type] for each in manifest.inputs}, output
        self.mixes_lengths = ATTENTION_MASK in self._dtypes

    def run(self, texts: Sequence[Sequence[int]]) -> list[Array]:
        lengths = np.array([len(text) for text in texts])
        positions = np.tile(np.arange(lengths.max()), (len(texts), 1))
        real, ids = positions < lengths[:, None], np.zeros_like(positions)
        ids[real] = np.concatenate(texts)
        known = {INPUT_IDS: ids, ATTENTION_MASK: real, POSITION_IDS: positions, _TOKEN_TYPES: 0 * ids}
        result = self._step({name: known[name].astype(dtype) for name, dtype in self._dtypes.items()})
        return [
            (rows if rows.ndim == 1 else rows[:length]).astype(np.float32)
            for rows, length in zip(result, lengths, strict=True)
        ]

    def close(self) -> None:
        vars(self).clear()

    def _step(self, feeds: dict[str, Array]) -> Array:
        raise NotImplementedError


class PaddedProgram(_Padded):
    """The backend runs the whole model, and onnxruntime computes its indices and masks."""

    def __init__(self, fused: Fused, output: str, choice: Choice, specs: Sequence[AttentionSpec]) -> None:
        super().__init__(fused.manifest, output)
        options = own_options()
        self._scratch = ScratchPages(choice, specs[0], Planned(-1), learns=False)
        self._program = SessionProgram(
            fused, choice, specs, HostAllocator(), lambda graph: GraphSession(graph, options, 1)
        )

    def _step(self, feeds: dict[str, Array]) -> Array:
        def stepping(attention: Attention, sizes: Array | None) -> Stepping:
            batch, tokens = feeds[INPUT_IDS].shape if sizes is None else sizes.tolist()
            self._scratch.plan(Sizes(batch, tokens, tokens))
            return self._scratch.stepping()

        return self._program.run(feeds, stepping, None)[self._output]


class PaddedGraph(_Padded):
    """onnxruntime runs the graph, and calls the backend for attention. It is the bridge's CacheOwner."""

    def __init__(self, fused: Fused, output: str, choice: Choice, specs: Sequence[AttentionSpec]) -> None:
        super().__init__(manifest := fused.manifest, output)
        self._session = GraphSession(fused, own_options(), choice.target.threads)
        self._bridge = bridge = Bridge(manifest.attentions, specs, len(manifest.caches), asks_for_plans=True)
        self._scratch: dict[int, ScratchPages] = {}
        for index, (each, spec) in enumerate(zip(manifest.attentions, specs, strict=True)):
            if each.cache not in self._scratch:
                self._scratch[each.cache] = ScratchPages(
                    choice, spec, bridge.planned[each.cache], learns=False
                )
            bridge.bind(index, self._scratch[each.cache].pool, 0)

    def plan(self, attention: Attention, sizes: Sizes) -> None:
        self._scratch[attention.cache].plan(sizes)

    def attend(self, attention: Attention, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        return self._scratch[attention.cache].attend(attention, spec, q, k, v)

    def _step(self, feeds: dict[str, Array]) -> Array:
        known = feeds | {TICKET: self._bridge.ticket}
        inputs = {name: known[name] for name in self._session.inputs}
        result: Array = self._bridge.run(
            lambda: self._session.run([self._output], inputs)[0], self, calls_back=True
        )
        return result
