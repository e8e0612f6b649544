"""Convolutions and delta rules as dispatches. The arguments mirror the Args of each kernel."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgeattn.gpu import attention
from edgeattn.gpu.device import Buffer, Dispatch
from edgeattn.gpu.memory import Memory
from edgeattn.gpu.model import recurrent_tiling
from edgeattn.gpu.model.commands import Placed, Work
from edgeattn.gpu.states import GpuStates
from edgeattn.op import Array
from edgeattn.op.rounding import ceil_div
from edgeattn.plugin.states import Transition
from edgeattn.program.ops import FUNCTIONS, MAX_TAPS, Activation, Convolve, Op, Recurrent
from edgeattn.program.weights import Files

_CHUNK = MAX_TAPS  # rows of a convolution for each thread
_MOST_ROWS = 512  # of a dispatch. A delta rule takes its tokens one by one, however wide the device
_DELTA_COST = 16  # of a token, for each float of the state, in a matmul's multiply-adds


class SpanBatch(NamedTuple):
    """The spans of one dispatch: rows of several sequences, all in one band."""

    band: int
    spans_at: int
    spans: int
    chunks: int
    """Of the longest."""
    rows: int


class RecurrentLayers:
    """A program's recurrent ops on a device: their kernels and their weights."""

    def __init__(self, memory: Memory, ops: Iterable[Op], files: Files) -> None:
        gpu, own = memory.gpu, dict.fromkeys(op for op in ops if isinstance(op, Recurrent))
        self._kernels = {op: gpu.kernel(recurrent_tiling.variant_of(op, gpu.description)) for op in own}
        self._weights = {op: _uploaded(memory, _weights(op, files)) for op in own}
        fitting = min((attention.SUBMIT_WORK // _cost(op) for op in own), default=1)
        self._most_rows = min(1 << max(fitting.bit_length() - 1, 0), _MOST_ROWS)

    def plan(self, transitions: Sequence[Transition], band: int, words: list[int]) -> tuple[SpanBatch, ...]:
        """Adds the spans to `words`. The batches do not depend on the slots, so a decode is a replay."""
        stride, row = min(band, self._most_rows), 0
        batches: dict[int, SpanBatch] = {}
        for tokens, source, target in transitions:
            end, slot = row + tokens, source
            while row < end:
                rows = min(end - row, stride - row % stride)
                batch = batches.get(row // stride) or SpanBatch(row // band, len(words), 0, 0, 0)
                chunks = max(batch.chunks, ceil_div(rows, _CHUNK))
                batches[row // stride] = SpanBatch(*batch[:2], batch.spans + 1, chunks, batch.rows + rows)
                words += (row % band, rows, slot, target)
                row, slot = row + rows, target
        return tuple(batches.values())

    def works(
        self,
        name: str,
        op: Recurrent,
        batches: Sequence[SpanBatch],
        placed: Mapping[str, Placed],
        words: Buffer,
        states: GpuStates,
    ) -> Iterator[Work]:
        kernel, (state, slot_floats) = self._kernels[op], states.bound(op.state, op.state_shape)
        constants = dict(kernel.variant.constants)
        for band, spans_at, spans, chunks, rows in batches:
            if isinstance(op, Convolve):
                inputs, columns = [op.x], placed[name].width
                f = op.activation or Activation()
                args = struct.pack(
                    "<3i2f", columns, _CHUNK, list(FUNCTIONS).index(f.function), f.before, f.after
                )
                grid = (ceil_div(columns, constants["THREADS"]), chunks, spans)
            else:
                inputs, sizes = [op.x, op.gates], (op.key_heads, op.value_heads, op.key_dim, op.value_dim)
                args = struct.pack("<4i2f", *sizes, op.epsilon, op.scale)
                columns = constants["THREADS"] // constants["SPLITS"]
                grid = (ceil_div(op.value_dim, columns), op.value_heads, spans)
            *read, y = (placed[each].buffers[band] for each in (*inputs, name))
            bound = (words, *read, self._weights[op], state, y)
            dispatch = Dispatch(kernel, bound, struct.pack("<2i", spans_at, slot_floats) + args, grid)
            yield Work([dispatch], rows * _cost(op))


def _cost(op: Recurrent) -> int:
    return int(np.prod(op.weights.shape if isinstance(op, Convolve) else (_DELTA_COST, *op.state_shape)))


def _weights(op: Recurrent, files: Files) -> Array:
    if isinstance(op, Convolve):
        bias = files.read(op.bias) if op.bias else np.zeros(op.state_shape[1], np.float32)
        return np.concatenate([files.read(op.weights).ravel(), bias])
    return np.concatenate([files.read(op.decay_scale), files.read(op.decay_bias)])


def _uploaded(memory: Memory, values: Array) -> Buffer:
    buffer = memory.allocate(values.nbytes)
    with memory.mapped(buffer, 0, values.nbytes, write=True) as view:
        view[...] = values.view(np.uint8)
    return buffer
