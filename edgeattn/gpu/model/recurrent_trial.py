"""The self-test of the recurrent ops' kernels."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import load_driver
from edgeattn.gpu.gpu import Gpu
from edgeattn.gpu.model.commands import Kernels
from edgeattn.gpu.model.executable import GpuExecutable
from edgeattn.gpu.selection import Selector
from edgeattn.gpu.states import GpuStates
from edgeattn.op import Array
from edgeattn.plugin import HostAllocator
from edgeattn.plugin.states import NO_SLOT, Recurring, Transition
from edgeattn.program.interpreter import interpret
from edgeattn.program.ops import (
    Activation,
    Convolve,
    DeltaRule,
    Input,
    Op,
    Output,
    Program,
    Recurrent,
    Routine,
)
from edgeattn.program.weights import Constants, Files, TensorRef

_LIMIT = 1e-4
_COLUMNS, _VALUE_DIM = 131, 19


def require_passed(selector: Selector, program: Program) -> None:
    """Runs it once, in a child process, at the program's own sizes. Raises Unsupported if it fails."""
    ops = [op for routine in program.routines for op in routine.ops.values()]
    taps = sorted({op.weights.shape[0] for op in ops if isinstance(op, Convolve)})
    key_dims = sorted({op.key_dim for op in ops if isinstance(op, DeltaRule)})
    if taps or key_dims:
        try:
            selector.in_child("model.recurrent_trial:self_test", "recurrent layers", taps, key_dims)
        except Unsupported as error:
            raise Unsupported(f"the device failed the self-test of recurrent layers: {error}") from error


def self_test(driver: str, index: int, taps: Sequence[int], key_dims: Sequence[int]) -> None:
    RecurrentTrial(Gpu(load_driver(driver), index), taps, key_dims).check()


class RecurrentTrial:
    def __init__(self, gpu: Gpu, taps: Sequence[int], key_dims: Sequence[int]) -> None:
        """It has an op for each of these sizes, which are what a build depends on. The others are uneven."""
        self._gpu, self._random, constants = gpu, np.random.default_rng(0), Constants()
        self._ops: dict[str, Op] = {"x": Input("x", _COLUMNS), "gates": Input("gates", 4)}
        for state, count in enumerate(taps):
            weights, bias = (constants.add(self._normal(*shape, _COLUMNS)) for shape in ([count], []))
            self._ops[f"a convolution of {count}"] = Convolve("x", weights, state, bias, Activation("silu"))
        for state, dim in enumerate(key_dims, len(taps)):
            x, decay = f"x{dim}", [constants.add(np.array(x, np.float32)) for x in ([-0.1, -2], [-4, 1])]
            self._ops[x] = Input(x, 2 * (dim + _VALUE_DIM))
            self._ops[f"a delta rule of {dim}"] = DeltaRule(
                x, "gates", 1, 2, dim, _VALUE_DIM, decay[0], decay[1], 1e-6, 0.3, state
            )
        self._files = Files(Path(), bytes(constants.data))

    def check(self, prompt: int = 37) -> None:
        """A prompt, and then its next token beside a new sequence's first. Raises Unsupported if wrong."""
        ops, allocator = self._ops, HostAllocator()
        tested = {name: op for name, op in ops.items() if isinstance(op, Recurrent)}
        host = {name: self._normal(prompt + 1, op.width) for name, op in ops.items() if isinstance(op, Input)}
        right = interpret(ops, self._files, host)
        outputs = {name: Output(name, "float32", None) for name in tested}
        program = Program((Routine(ops, outputs, TensorRef("", 0, "uint8", (0,))),))
        steps = [
            (list(range(prompt)), [Transition(prompt, NO_SLOT, 1)]),
            ([0, prompt], [Transition(1, NO_SLOT, 0), Transition(1, 1, 2)]),
        ]
        sizes, kernels = [int(np.prod(op.state_shape)) for op in tested.values()], Kernels(self._gpu, {})
        with (
            closing(GpuStates(self._gpu, sizes, allocator)) as pool,
            closing(
                GpuExecutable(self._gpu, kernels, program, self._files, [], (allocator, allocator))
            ) as run,
        ):
            pool.resize(3)
            for rows, transitions in steps:
                fed = {name: x[rows] for name, x in host.items()}
                for name, result in run.run(0, fed, [], Recurring(pool, tuple(transitions))).items():
                    error = np.linalg.norm(result - right[name][rows]) / np.linalg.norm(right[name][rows])
                    if not error <= _LIMIT:
                        raise Unsupported(f"{name} is wrong by {error:.2g}, where {_LIMIT:g} is allowed")

    def _normal(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32)
