"""`edgeattn.CacheManager`: steps, growth, windows, RoPE and editing."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import Rope
from edgeattn.testing import compare
from edgeattn.testing.case import case
from edgeattn.testing.compare import require
from edgeattn.testing.mirror import Mirror, Tracked
from edgeattn.testing.rig import Rig
from edgeattn.testing.suites.dense import OPTIONS

CHUNKS = (16, 64, 32)
LAYERS = (None, None)
OUT_AXES = ("layer", *compare.AXES)


@case("cache", [*CHUNKS, 192], quick=2)
def prefill_then_decode(rig: Rig, chunk: int) -> None:
    mirror = Mirror(rig, windows=LAYERS, chunk=chunk)
    mirror.verify(mirror.filled(61, 1, 1, 1, 1, 1, 3, 0, 70, 1))


@case("cache", itertools.product(CHUNKS, (2, 1, 3)))
def across_the_capacity(rig: Rig, chunk: int, more: int) -> None:
    mirror = Mirror(rig, windows=LAYERS, chunk=chunk)
    sequence = mirror.filled(chunk - 1)
    require(mirror.manager.capacity == chunk, f"{chunk - 1} tokens took room for {mirror.manager.capacity}")
    mirror.step((sequence, more))
    mirror.verify(sequence)


@case("cache", [(21, 150), (100, 700)])
def prefill_after_a_past(rig: Rig, past: int, more: int) -> None:
    mirror = Mirror(rig)
    tokens = mirror.draw(past + more)
    whole, sliced = mirror.filled(tokens), mirror.filled(tokens[:past], tokens[past:])
    mirror.still_holds(sliced, mirror.stored(whole), "a prompt stored in two steps, against one,")


@case("cache", CHUNKS)
def prefill_and_decode_in_one_step(rig: Rig, chunk: int) -> None:
    mirror = Mirror(rig, windows=LAYERS, chunk=chunk)
    sequences = [mirror.new() for _ in range(4)]
    for counts in ((40, 1, 0, 70), (1, 66, 5, 1), (1, 1, 1, 1), (30, 0, 1, 9)):
        mirror.step(*zip(sequences, counts, strict=True))
        sequences.reverse()
    for sequence in sequences:
        mirror.verify(sequence)


@case("cache", [(7, 5), (26, 26), (80, 80), (96, 96), (129, 65), (512, 512)])
def dims_after_dropping_old_tokens(rig: Rig, dim: int, value_dim: int) -> None:
    mirror = Mirror(rig, heads=8, dim=dim, value_dim=value_dim, windows=(None, 40), chunk=16)
    mirror.verify(mirror.filled(50, 45, 1, 1, 20))


@case("cache")
def max_tokens(rig: Rig) -> None:
    mirror = Mirror(rig, max_tokens=64)
    sequence = mirror.filled(60)
    stored = mirror.stored(sequence)
    rig.refuses(BadInput, ["60", "5", "64"], lambda: mirror.step((sequence, 5)))
    mirror.still_holds(sequence, stored, "the cache, after a step that was refused,")
    mirror.step((sequence, 4))
    mirror.verify(sequence)


@case("cache")
def a_long_context_costs_nothing_until_used(rig: Rig) -> None:
    held = []
    for declared in (64, 131072):
        mirror = Mirror(rig, windows=LAYERS, max_tokens=declared)
        mirror.filled(10)
        require(mirror.manager.capacity == 64, f"10 tokens took room for {mirror.manager.capacity}")
        held.append(rig.allocator.held)
        mirror.manager.close()
    require(held[0] == held[1], f"10 tokens took {held[1]} bytes out of 128k, and {held[0]} out of 64")


@case("masks", ["bool", "add"])
def through_the_cache(rig: Rig, kind: str) -> None:
    mirror = Mirror(rig, chunk=16)
    first, second = mirror.filled(40), mirror.filled(3)
    for counts in ((9, 30), (1, 1)):
        mask = rig.normal(2, 4, max(counts), len(first.tokens) + counts[0])
        mirror.step(*zip((first, second), counts, strict=True), mask=mask > -0.5 if kind == "bool" else mask)


def _option(names: str) -> None:
    @case("options-together" if names == "all" else names)
    def cached(rig: Rig) -> None:
        mirror = Mirror(rig)
        first, second = mirror.filled(70, 1, **rig.options(names)), mirror.new()
        mirror.step((first, 1), (second, 45), **rig.options(names))


for _names in OPTIONS:
    _option(_names)


@case("window", [(24, 16), (1, 16), (16, 16), (33, 32), (64, 64), (100, 64)])
def layers_drop_pages(rig: Rig, window: int, chunk: int) -> None:
    mirror = Mirror(rig, windows=(window, None, window), chunk=chunk)
    first, second = mirror.filled(130, 1, 1, 60), mirror.filled(5)
    for counts in ((1, 70), (17, 1), (1, 1)):
        mirror.step(*zip((first, second), counts, strict=True))
    mirror.verify(first)
    mirror.verify(second)


_ROPES = [("halves", 32, 32), ("pairs", 32, 16), ("halves", 80, 20), ("pairs", 64, 64), ("halves", 7, 6)]


@case("rope", [*_ROPES, ("halves", 26, 26), ("pairs", 26, 26), ("halves", 128, 128)], quick=2)
def in_the_manager(rig: Rig, style: str, dim: int, turned: int) -> None:
    rope = Rope.from_theta(turned, interleaved=style == "pairs")
    mirror = Mirror(rig, heads=8, dim=dim, windows=(None, 30), rope=rope, chunk=16)
    first, second = mirror.filled(50, 1), mirror.new()
    mirror.step((first, 1), (second, 21))
    mirror.step((first, 19), (second, 1))
    mirror.verify(first)
    mirror.verify(second)


@case("editing", CHUNKS)
def truncate(rig: Rig, chunk: int) -> None:
    mirror = Mirror(rig, windows=LAYERS, chunk=chunk)
    sequence = mirror.filled(100)
    for length, more in ((70, 1), (65, 9), (64, 1), (3, 40), (1, 2)):
        sequence.truncate(length)
        mirror.step((sequence, more))
        mirror.verify(sequence)


@case("editing", CHUNKS)
def truncate_to_nothing_is_a_new_cache(rig: Rig, chunk: int) -> None:
    used, fresh = (Mirror(rig, windows=(None, 30), chunk=chunk) for _ in range(2))
    sequence, new, prompt = used.filled(100), fresh.new(), used.draw(71)
    sequence.truncate(0)
    for part in (prompt[:70], prompt[70:]):
        again, first = used.step((sequence, part)), fresh.step((new, part))
        compare.identical(again, first, "the result after truncating to 0", axes=OUT_AXES)
    used.still_holds(sequence, fresh.stored(new), "the cache after truncating to 0")


@case("editing", CHUNKS)
def forks_share_until_they_write(rig: Rig, chunk: int) -> None:
    mirror = Mirror(rig, windows=LAYERS, chunk=chunk)
    parent = mirror.filled(75)
    stored, forks = mirror.stored(parent), [parent.fork() for _ in range(3)]
    forks[2].truncate(20)
    mirror.step(*zip(forks, (1, 30, 2), strict=True))
    mirror.step(*((fork, 1) for fork in forks))
    mirror.still_holds(parent, stored, "a cache whose forks have grown")
    mirror.step((parent, 2))
    for sequence in (parent, *forks):
        mirror.verify(sequence)


@case("editing", itertools.product((64, 16, 32), (None, "rope")), quick=2)
def keep_five_of_the_last_eight(rig: Rig, chunk: int, rope: str | None) -> None:
    mirror = Mirror(rig, windows=LAYERS, chunk=chunk, rope=Rope.from_theta(32) if rope else None)
    sequence = mirror.filled(59, 8)
    fork, stored = sequence.fork(), mirror.stored(sequence)
    sequence.keep((0, 59), (59 + 1, 3), (59 + 5, 2))
    mirror.verify(sequence)
    mirror.step((sequence, 3))
    mirror.still_holds(fork, stored, "a fork of a cache that was edited")


@case("editing", [(7, 5), (26, 26), (80, 80), (96, 96)])
def keep_the_first_and_the_latest(rig: Rig, dim: int, value_dim: int) -> None:
    mirror = Mirror(rig, heads=8, dim=dim, value_dim=value_dim, rope=Rope.from_theta(dim))
    sequence = mirror.filled(150)
    sequence.keep((0, 4), (57, 93))
    mirror.verify(sequence)
    for count in (1, 40):
        mirror.step((sequence, count))


@case("files", ["here", "from-reference", "to-reference"], quick=2)
def save_and_load(rig: Rig, way: str) -> None:
    def manager(reference: bool) -> Mirror:
        elsewhere: dict[str, Any] = {"backend": "reference"} if reference else {}
        return Mirror(rig, windows=(None, 30), rope=Rope.from_theta(32), chunk=16, **elsewhere)

    source, target = manager(way == "from-reference"), manager(way == "to-reference")
    saved, path = source.filled(75), Path(rig.closing.enter_context(TemporaryDirectory())) / "cache"
    saved.cache.save(path)
    loaded = Tracked(target.manager.load(path), saved.tokens)
    target.still_holds(loaded, source.stored(saved), "a cache that was loaded")
    target.step((loaded, 7))
    target.verify(loaded)


@case("editing", CHUNKS)
def trim_moves_pages_and_frees_memory(rig: Rig, chunk: int) -> None:
    mirror = Mirror(rig, windows=LAYERS, chunk=chunk)
    first, second = mirror.filled(130), mirror.filled(70)
    stored, held = mirror.stored(second), rig.allocator.held
    first.cache.close()
    mirror.manager.trim()
    require(rig.allocator.held < held, f"trim left all {held} bytes held")
    mirror.still_holds(second, stored, "a cache that trim has moved")
    mirror.step((second, 3))


@case("out-of-memory")
def room_for_sixteen_tokens(rig: Rig) -> None:
    """The layers differ in their window, so each has a pool to grow, and growth can fail between them."""
    mirror = Mirror(rig, dim=7, value_dim=5, windows=(None, 64), chunk=16)
    sequence = mirror.new()
    for count, least_faults in ((16, 1), (1, 2)):
        stored, faults, new = mirror.stored(sequence), rig.allocator.faults, mirror.draw(count)
        rig.each_allocation_failing(
            lambda: mirror.step((sequence, new)),  # noqa: B023
            lambda: mirror.still_holds(sequence, stored, "the cache after an allocation failed"),  # noqa: B023
        )
        require(rig.allocator.faults - faults >= least_faults, "the pool grew without asking the allocator")
        require(mirror.manager.capacity == 16 * least_faults, f"the capacity is {mirror.manager.capacity}")
        mirror.verify(sequence)


@case("threads")
def a_manager_for_each_thread(rig: Rig) -> None:
    mirrors = [Mirror(rig) for _ in range(3)]
    prompts = [mirror.draw(90) for mirror in mirrors]
    cuts = list(itertools.pairwise(np.cumsum([0, 60, *[1] * 8, 22])))
    with ThreadPoolExecutor(len(mirrors)) as threads:
        runs = [
            threads.submit(mirror.filled, *(prompt[start:end] for start, end in cuts))
            for mirror, prompt in zip(mirrors, prompts, strict=True)
        ]
    for mirror, run in zip(mirrors, runs, strict=True):
        mirror.verify(run.result())
