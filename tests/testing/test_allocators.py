"""The allocators for tests, and that the ledger which they keep is the whole truth."""

import json
import subprocess
import sys

import numpy as np
import pytest

from edgeattn import OutOfMemory
from edgeattn.files import installed_file
from edgeattn.op import KV_TYPES
from edgeattn.testing import FailingAllocator, Failure, GuardedAllocator
from programs import run, tool
from support import missing


def test_blocks_are_aligned_and_hold_nan_when_new_and_when_freed():
    allocator = GuardedAllocator()
    block = allocator.allocate(100, "host")
    assert block.data.ctypes.data % 64 == 0
    assert np.isnan(block.data.view(np.float32)).all()
    block.data[:] = 0
    allocator.free(block)
    assert np.isnan(block.data.view(np.float16)).all()


def test_the_ledger_counts_both_places_and_tells_of_leaks_and_double_frees():
    allocator = GuardedAllocator()
    host, _ = allocator.allocate(100, "host"), allocator.allocate(30, "device")
    allocator.free(host)
    assert (allocator.allocations, allocator.held, allocator.peak) == (2, 30, 130)
    allocator.verify(leaks=False)
    with pytest.raises(Failure, match="30 bytes leaked"):
        allocator.verify()
    allocator.free(host)
    with pytest.raises(Failure, match="freed twice"):
        allocator.verify(leaks=False)


@pytest.mark.parametrize(("once", "pattern"), [(False, "..xxx."), (True, "..x...")])
def test_it_fails_when_told_to(once, pattern):
    allocator = FailingAllocator()

    def attempt():
        try:
            allocator.free(allocator.allocate(8, "host"))
        except OutOfMemory:
            return "x"
        return "."

    with allocator.failing(after=2, once=once):
        inside = "".join(attempt() for _ in range(5))
    assert (inside + attempt(), allocator.faults) == (pattern, pattern.count("x"))


def test_the_cpu_library_imports_nothing_that_allocates():
    library = installed_file("edgeattn_cpu", "libedgeattn_cpu.so")
    imports = run(
        [tool("llvm-nm"), "--dynamic", "--undefined-only", "--format=just-symbols", library]
    ).split()
    assert any("pthread_create" in name for name in imports)
    words = ("alloc", "memalign", "mmap", "brk", "strdup", "_Zn")
    assert [name for name in imports if any(word in name for word in words)] == []


RESIDENT = """
import json, re, sys
from pathlib import Path
import numpy as np
import edgeattn
from edgeattn.testing import GuardedAllocator

def note():
    status = Path("/proc/self/status").read_text()
    now, peak = (1024 * int(re.search(name + r":\\s*(\\d+)", status)[1]) for name in ("VmRSS", "VmHWM"))
    notes.append([now, allocator.held, peak, allocator.peak])

def grow(cache, steps):
    for _ in range(steps):
        with manager.step([(cache, 64)]) as step:
            for layer in range(8):
                step.attend(layer, x, x, x, window=8)

notes, allocator = [], GuardedAllocator()
x = np.random.default_rng(0).standard_normal((64, 4, 128), np.float32)
manager = edgeattn.CacheManager(
    layers=8, kv_heads=4, head_dim=128, kv=sys.argv[1], backend="cpu", threads=2, allocator=allocator
)
cache = manager.new()
grow(cache, 2); note()
grow(cache, 80); note()
fork = cache.fork(); fork.truncate(1000); grow(fork, 20); note()
cache.close(); manager.trim(); note()
manager.close(); note()
print(json.dumps(notes))
"""


@pytest.mark.parametrize("kv", KV_TYPES)
def test_resident_memory_follows_the_ledger_up_and_down(kv):
    if sys.platform != "linux":
        missing("resident memory is read from Linux's /proc")
    output = subprocess.run(
        [sys.executable, "-c", RESIDENT, kv], capture_output=True, check=True, timeout=100
    )
    first, *later = np.array(json.loads(output.stdout))
    resident, held, peak_resident, peak_held = (later - first).T
    assert held.max() > (25e6 if kv == "int4" else 50e6)
    assert np.abs(resident - held).max() < 3e6
    assert np.abs(peak_resident - peak_held).max() < 3e6
