"""What a backend provides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from edgeattn.op import Array, AttentionSpec, CallerPages
from edgeattn.plugin.memory import Allocator
from edgeattn.plugin.plan import PageLayout, StepPlan

INTERFACE = 1


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    software: bool = False
    """A GPU driver that runs on the CPU. `auto` never picks one."""
    problem: str | None = None
    """Why this device cannot be used."""
    details: Mapping[str, object] = field(default_factory=dict)
    """Limits and features, for `edgeattn devices` to show."""


@dataclass(frozen=True)
class Availability:
    devices: tuple[DeviceInfo, ...] = ()
    reason: str | None = None
    """Why there are no devices, and what to install."""


@dataclass(frozen=True)
class Target:
    """Where the user wants the work done."""

    device: int
    """An index into `Availability.devices`."""
    threads: int


class PageStore(Protocol):
    """The bytes of pages, in any layout. A page holds `page_size` tokens of every layer and kv head."""

    @property
    def page_nbytes(self) -> int:
        """What one page takes."""

    def resize(self, pages: int) -> None:
        """Hold this many pages, a multiple of `chunk_pages`, keeping those that remain. All or nothing."""

    def read(self, layer: int, pages: Array) -> Array:
        """A copy of these pages, as `layout.record` (pages, kv_heads)."""

    def write(self, layer: int, pages: Array, records: Array) -> None:
        """The inverse of `read`."""

    def copy(self, source: int, target: int) -> None:
        """Copy a page, in every layer."""


class Pool(PageStore, Protocol):
    """Pages, and attention over them.

    One thread calls a pool at a time. Whatever fails, tokens that a sequence already held stay as they are.
    A pool that sets `applies_smoothing = True` gets `AttentionSpec.smoothing`. For any other, the caller
    turns and smooths the queries and keys itself.
    """

    def attend(self, plan: StepPlan, layer: int, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        """Append k and v, then attend. All are float32 (tokens, heads, dim), sequences end to end.

        The inputs may be strided and read-only. Slots past a sequence's length may hold anything, NaN too.
        """

    def close(self) -> None:
        """Free everything, at once."""


@runtime_checkable
class AgeingPool(Protocol):
    """Optional for a pool, and needed for `kv="int4"`. Its backend sets `ages_pages = True`.

    The pool's own pages are int8. A plan lists aged page n as `~n`, and never appends to one. Both kinds hold
    their tokens rotated: `attend` rotates q, k and v after RoPE and smoothing, and rotates the result back.
    """

    @property
    def aged(self) -> PageStore:
        """The 4-bit pages, which cross as `layout.aged_record`. Closing the pool frees them too."""

    def age(self, sources: Array, targets: Array) -> None:
        """Quantize full pages into these of `aged`, in every layer, as `edgeattn.plugin.ageing.age` does.

        Both are int32. It is called between steps, and leaves the sources as they are.
        """


class Backend(Protocol):
    name: str
    interface: int
    """The value of INTERFACE that the backend was written for."""
    priority: int | None
    """`auto` tries the highest first. None, as most plugins want, means only when named."""

    def probe(self) -> Availability:
        """Its devices, or why there are none."""

    def declines(self, spec: AttentionSpec) -> str | None:
        """Why it cannot compute this, or None."""

    def pool(self, layout: PageLayout, allocator: Allocator, target: Target) -> Pool:
        """An empty pool, which takes all of its memory through `allocator`."""


@runtime_checkable
class Accelerates(Protocol):
    """Optional for a backend whose probe is slow. `auto` times it once, then probes it only if it wins."""

    def hardware(self) -> str:
        """Its real devices and their drivers, or "" for none. Cheap, unless the machine has changed."""


@runtime_checkable
class ReadsCallerPages(Protocol):
    """Optional for a backend: attend over the caller's arrays where they lie, instead of through a pool."""

    def attend_pages(
        self, spec: AttentionSpec, q: Array, pages: CallerPages, allocator: Allocator, target: Target
    ) -> Array:
        """q is float32 (tokens, heads, head_dim), and the result float32 (tokens, heads, value_dim)."""
