"""Optional for a backend, and provisional: run a whole model, as an `edgeattn.program.ops.Program`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from edgeattn.op import Array, AttentionSpec
from edgeattn.plugin.interface import Pool, Target
from edgeattn.plugin.memory import Allocator
from edgeattn.plugin.plan import StepPlan
from edgeattn.plugin.states import Recurring
from edgeattn.program.ops import Program
from edgeattn.program.weights import Files


@dataclass(frozen=True, eq=False)
class Attending:
    """What `Pool.attend` would get, for attentions that differ only in their layer."""

    pool: Pool
    plan: StepPlan
    spec: AttentionSpec
    layers: Mapping[int, int]
    """For each attention's index, its layer in the pool. For shared ones, the plan appends nothing."""


class Executable(Protocol):
    """One thread calls it at a time, always with the same pools, which its own backend made."""

    def run(
        self, routine: int, host: Mapping[str, Array], attendings: Sequence[Attending]
    ) -> dict[str, Array]:
        """The routine's outputs, as float32 (rows, columns).

        `host` has the outputs of its host graph.
        """

    def close(self) -> None:
        """Free everything, at once."""


class RecurrentExecutable(Executable, Protocol):
    """What a backend that `KeepsStates` compiles."""

    def run(
        self,
        routine: int,
        host: Mapping[str, Array],
        attendings: Sequence[Attending],
        recurring: Recurring | None = None,
    ) -> dict[str, Array]:
        """`recurring` is given if the routine has recurrent ops."""


@runtime_checkable
class Compiles(Protocol):
    def compile(
        self,
        program: Program,
        files: Files,
        specs: Sequence[AttentionSpec],
        allocators: tuple[Allocator, Allocator],
        target: Target,
    ) -> Executable:
        """`allocators` are for weights, and for activations. After Unsupported, it gets only attention."""


def compiles_for_gpu(backend: object) -> bool:
    """A backend whose programs run on the host's own processor says so with `on_host = True`."""
    return isinstance(backend, Compiles) and not getattr(backend, "on_host", False)


@runtime_checkable
class Profiles(Protocol):
    def profile(self, target: Target) -> AbstractContextManager[dict[str, float]]:
        """The seconds in each kind of op or kernel, for what the backend runs inside the block."""
