"""What the CPU offers."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from edgeattn.errors import Unsupported
from edgeattn.op import Array, AttentionSpec, CallerPages
from edgeattn.plugin import Allocator, Availability, DeviceInfo, PageLayout, Pool, Target
from edgeattn.plugin.compiling import RecurrentExecutable
from edgeattn.plugin.cores import performance_cores
from edgeattn.plugin.states import HostStates, StatePool
from edgeattn.program.ops import Program
from edgeattn.program.weights import Files
from edgeattn_cpu import library
from edgeattn_cpu.executable import CpuExecutable, Timings
from edgeattn_cpu.pool import CpuPool


class CpuBackend:
    name = "cpu"
    interface = 1
    priority: int | None = 50
    on_host = True
    ages_pages = True

    def __init__(self) -> None:
        self._timings = Timings()

    def probe(self) -> Availability:
        try:
            isa = library.chosen_isa()
        except Unsupported as error:
            return Availability(reason=str(error))
        details = {"instruction sets": ", ".join(library.instruction_sets()), "threads": performance_cores()}
        return Availability((DeviceInfo(f"{platform.machine()} with {isa.name.decode()}", details=details),))

    def declines(self, spec: AttentionSpec) -> str | None:
        return None

    def pool(self, layout: PageLayout, allocator: Allocator, target: Target) -> Pool:
        return CpuPool(layout, allocator, target.threads)

    def states(self, sizes: Sequence[int], allocator: Allocator, target: Target) -> StatePool:
        return HostStates(sizes, allocator)

    def attend_pages(
        self, spec: AttentionSpec, q: Array, pages: CallerPages, allocator: Allocator, target: Target
    ) -> Array:
        # A pool with no pages of its own: its layout is that of the blocks converted in scratch.
        layout = PageLayout(1, spec.kv_heads, spec.head_dim, spec.value_dim, "float32")
        with closing(CpuPool(layout, allocator, target.threads)) as pool:
            return pool.attend_foreign(spec, q, pages)

    def compile(
        self,
        program: Program,
        files: Files,
        specs: Sequence[AttentionSpec],
        allocators: tuple[Allocator, Allocator],
        target: Target,
    ) -> RecurrentExecutable:
        return CpuExecutable(program, files, specs, allocators, target.threads, self._timings)

    @contextmanager
    def profile(self, target: Target) -> Iterator[dict[str, float]]:
        self._timings.seconds = {}
        try:
            yield self._timings.seconds
        finally:
            self._timings.seconds = None
