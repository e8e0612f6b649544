"""What a decoder's ONNX graph is fed in one step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgeattn.cache import RuntimeStep
from edgeattn.decode.executor import Chunk
from edgeattn.errors import Unsupported
from edgeattn.op import Array
from edgeattn.ort.feeds import numpy_type
from edgeattn.program import manifest as names
from edgeattn.program.manifest import Manifest, Recurrence


def reordered(state: Recurrence, values: Array) -> Array:
    """From the cache's order of axes to the graph's, or back."""
    return np.ascontiguousarray(values.swapaxes(-1, -2)) if state.transposed else values


class DecoderInputs:
    def __init__(self, manifest: Manifest, ports: Mapping[str, Any]) -> None:
        """`ports` are the graph's inputs, as onnxruntime lists them."""
        assert manifest.generation is not None
        self._generation = manifest.generation
        self._fused = sum(not each.shared for each in manifest.attentions)
        self._layer = manifest.attentions[0] if manifest.attentions else manifest.generation.unfused[0]
        self._types = {name: numpy_type(each.type) for name, each in ports.items()}

    def __call__(
        self, step: RuntimeStep, chunks: Sequence[Chunk], ids: Array, rows: Array
    ) -> dict[str, Array]:
        positions = step.positions[None]
        known = {names.INPUT_IDS: ids[None], names.ROWS: rows}
        known |= {names.POSITIONS: positions, names.POSITION_IDS: positions}
        if not self._generation.mixes_sequences:
            known |= self._of_one_sequence(chunks[0], step.sequences[0].length)
        for index, state in enumerate(self._generation.states):
            if state.past in self._types:
                known[state.past] = reordered(state, step.read_state(index))
        return {name: np.asarray(known[name], dtype) for name, dtype in self._types.items() if name in known}

    def _of_one_sequence(self, chunk: Chunk, length: int) -> dict[str, Any]:
        switch = self._generation.rope_switch or 0
        if names.LENGTH not in self._types and length <= switch < chunk.length:
            raise Unsupported(
                f"this folder's graph cannot read more than {switch} tokens in slices, since "
                "its RoPE changes there: prepare the model again"
            )
        known: dict[str, Any] = {names.ATTENTION_MASK: np.ones((1, length)), names.LENGTH: chunk.length}
        for index, unfused in enumerate(self._generation.unfused, self._fused):
            for name, tokens in zip(unfused.past, chunk.cache.read(index), strict=True):
                known[name] = tokens.transpose(1, 0, 2)[None]
        past = (1, self._layer.kv_heads, length - len(chunk.tokens), self._layer.head_dim)
        return known | {name: past for name in self._types if name.startswith(names.SHAPE_OF)}
