"""What a GPU API provides. A device only allocates, compiles and launches; all else is written once, here."""

import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias, cast

from edgeattn.op import Array

Feature: TypeAlias = Literal["fp16", "integer_dot", "mixed_dot", "cooperative_matrix"]
"""`integer_dot` multiplies four signed bytes by four signed ones, and `mixed_dot` by four unsigned ones.
A GPU has each only if its driver says that it is accelerated, and a software device if it works at all.
`cooperative_matrix` multiplies square float16 matrices across a subgroup, with float32 sums."""
Vendor: TypeAlias = Literal["qualcomm", "arm", "amd", "nvidia", "intel", "apple", "other"]

ARGS_BYTES = 128
"""The most that a dispatch passes by value."""
MAX_GROUPS = 2**15
"""Along one axis of a grid. Vulkan promises twice that."""
FORKED = (
    "this process was forked after its parent had used a GPU driver, and drivers do not survive a fork: "
    'use the cpu backend here, or start the process with multiprocessing\'s "spawn"'
)


@dataclass(frozen=True)
class Description:
    name: str
    driver: str
    software: bool
    unified: bool
    """The host can map the memory that kernels read fastest."""
    memory_bytes: int
    buffer_bytes: int
    """The largest buffer that can be both allocated and bound."""
    local_bytes: int
    threads: int
    """The most in one group."""
    features: tuple[Feature, ...]
    problem: str | None = None
    """Why the kernels cannot run here."""
    vendor: Vendor = "other"
    """Who designed the GPU. A software device's is "other"."""
    subgroup_size: int = 0
    """Threads that run in step, or 0 if the driver does not say."""
    matrix_size: int = 0
    """The side of a cooperative matrix, where there is that feature."""


class Variant(NamedTuple):
    """One build of a kernel file."""

    name: str
    switches: tuple[tuple[str, int], ...]
    """For the preprocessor. An API that ships binaries has one for each combination."""
    constants: tuple[tuple[str, int], ...]
    """Each CONSTANT of the file."""


class Buffer(Protocol):
    nbytes: int

    def mapped(self, offset: int, nbytes: int, *, write: bool) -> AbstractContextManager[Array]:
        """Those bytes as uint8, to be overwritten or read. No view of them may outlive the block."""

    def free(self) -> None: ...


class Kernel(Protocol):
    @property
    def variant(self) -> Variant: ...

    def binary(self) -> bytes:
        """What lets `Device.build` skip the compiler next time, or nothing."""


class Dispatch(NamedTuple):
    kernel: Kernel
    buffers: tuple[Buffer, ...]
    args: bytes
    groups: tuple[int, int, int]


class Copy(NamedTuple):
    source: Buffer
    source_offset: int
    target: Buffer
    target_offset: int
    nbytes: int


Command: TypeAlias = Dispatch | Copy


class Transfer(NamedTuple):
    """A contiguous array, and the mappable buffer at whose start its bytes lie."""

    buffer: Buffer
    array: Array


class Recording(Protocol):
    """Commands with everything bound. Each sees what those before it wrote."""

    def run(self, writes: Sequence[Transfer], reads: Sequence[Transfer]) -> Sequence[float]:
        """The writes, the commands and the reads, in one submit and one wait.

        If the recording is timed, returns each command's seconds.
        """

    def free(self) -> None: ...


class Device(Protocol):
    """One thread calls it at a time. A failed call raises OutOfMemory, Unsupported or DeviceLost."""

    description: Description

    def allocate(self, nbytes: int, *, mappable: bool) -> Buffer: ...

    def build(self, variant: Variant, binary: bytes | None) -> Kernel:
        """Raises Unsupported, with the compiler's log."""

    def record(self, commands: Sequence[Command], *, timed: bool) -> Recording: ...


class Driver(Protocol):
    """A module, or an object in one. Importing it raises Unsupported if the API's libraries are missing."""

    def describe(self) -> list[Description]:
        """Every device. If there is none, raises Unsupported, saying what to install."""

    def open_device(self, index: int) -> Device: ...

    def source(self, variant: Variant) -> bytes:
        """What the compiler gets."""


def load_driver(name: str) -> Driver:
    return cast(Driver, pkgutil.resolve_name(name))
