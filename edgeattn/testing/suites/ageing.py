"""`kv="int4"`: pages that age into 4 bits, in a pool and through all that a cache can do."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from edgeattn.op import KV, Rope, checks
from edgeattn.plugin import AgeingPool, PageLayout, SequencePlan, StepPlan, ageing, records
from edgeattn.testing import compare, expected
from edgeattn.testing.case import case
from edgeattn.testing.compare import require
from edgeattn.testing.mirror import AGED_LIMIT, STORED_AXES, Mirror, Tracked
from edgeattn.testing.rig import Rig
from edgeattn.testing.samples import SmallLlama
from edgeattn.testing.suites.hazards import NOT_FINITE
from edgeattn.testing.suites.programs import Twins

INT4: list[KV] = ["int4"]


@case("ageing", [(16, 7, 5), (64, 64, 64), (32, 80, 26), (16, 192, 136)], kv=INT4, quick=2)
def in_a_pool(rig: Rig, page_size: int, dim: int, value_dim: int) -> None:
    """`age` and the shared format, then attention over both kinds of page, for every height of tile."""
    layout = PageLayout(2, 2, dim, value_dim, rig.kv, page_size, chunk_pages=2)
    spec = checks.spec(2, 2, dim, value_dim, kv=rig.kv, causal=True)
    rig.choice.require(spec)
    pool = rig.closing.enter_context(
        closing(rig.choice.backend.pool(layout, rig.allocator, rig.choice.target))
    )
    require(isinstance(pool, AgeingPool), "the backend sets ages_pages, but its pool is no AgeingPool")
    aged = cast(AgeingPool, pool).aged
    own, targets = np.array([3, 0, 1, 2], np.int32), np.array([3, 0], np.int32)
    pool.resize(4)
    aged.resize(4)
    pages = np.zeros((2, 4, 2), layout.record)
    for layer, some in enumerate(pages):
        for page in some:
            records.append(page, 0, rig.normal(page_size, 2, dim) + 3, rig.normal(page_size, 2, value_dim))
        pool.write(layer, own, some)

    cast(AgeingPool, pool).age(rig.guarded(own[1:3]), rig.guarded(targets))
    for layer, right in enumerate(ageing.age(pages[:, 1:3], layout)):
        held = aged.read(layer, targets)
        require(held.dtype == layout.aged_record, f"read gave {held.dtype}, not the layout's aged_record")
        # A code that is nearly halfway between two steps may go either way.
        decoded = (records.decode(ageing.widened(each, layout)) for each in (held, right))
        for x, y in zip(*decoded, strict=True):
            compare.close(x, y.astype(np.float64), AGED_LIMIT / 3, axes=STORED_AXES, what="an aged page")
        aged.write(layer, targets, rig.guarded(right))
    aged.copy(3, 1)
    rig.each_allocation_failing(lambda: aged.resize(40), lambda: None)
    aged.resize(2)

    table, length = np.array([3, ~1, ~0, 2], np.int32), 4 * page_size
    pages[1, 1:3] = ageing.widened(ageing.age(pages[1, 1:3], layout), layout)
    k, v = records.decode(pages[1])
    for x, y in zip(records.decode(ageing.read(pool, layout, 1, table)), (k, v), strict=True):
        compare.identical(x, y, "a page that was written, copied and read", axes=STORED_AXES)
    for queries in (*range(1, 7), length):
        q, plan = rig.normal(queries, 2, dim), StepPlan((SequencePlan(queries, 0, length, 0, table),))
        out = rig.call(pool.attend, plan, 1, spec, q, k[:0], v[:0])
        rig.expect(compare.by_sequence(out, [queries]), expected.ragged([(q, k, v)], causal=True))


@case("ageing", [(64, None), (16, "all"), (32, "softcap"), (192, "alibi+sinks")], kv=INT4, quick=2)
def prefill_then_decode(rig: Rig, chunk: int, names: str | None) -> None:
    options = {name: value for name, value in rig.options(names).items() if name != "window"}
    mirror = Mirror(rig, windows=(None, 300), rope=Rope.from_theta(32), chunk=chunk)
    first, second = mirror.filled(254, 1, 1, 1, 190, **options), mirror.filled(5, **options)
    for counts in ((1, 330), (1, 1), (70, 2)):
        mirror.step(*zip((first, second), counts, strict=True), **options)
    mask = rig.normal(2, 4, 3, len(first.tokens) + 3) > -0.5
    mirror.step((first, 3), (second, 1), mask=mask, **options)
    mirror.verify(first)
    mirror.verify(second)


@case("ageing", [2048, 256], kv=INT4)
def frees_the_memory(rig: Rig, step: int) -> None:
    mirror = Mirror(rig, heads=1, kv_heads=1, dim=64)
    sequence, held = mirror.new(), rig.allocator.held
    for _ in range(2048 // step):
        tokens = mirror.draw(step)
        with mirror.manager.uneven_step([(sequence.cache, step, 0)]) as one:
            one.append(0, checks.spec(1, 1, 64, 64, kv=rig.kv, causal=True), tokens.k[0], tokens.v[0])
    in_int8 = 32 * mirror.manager.pools[0].page_nbytes
    require(
        mirror.manager.nbytes <= 0.7 * in_int8, f"it takes {mirror.manager.nbytes} bytes of int8's {in_int8}"
    )
    mirror.manager.trim()
    require(rig.allocator.held - held <= 0.6 * in_int8, f"{rig.allocator.held} bytes are held after trim")


@case("ageing", [64, 16], kv=INT4)
def forks_rewinds_and_keep(rig: Rig, chunk: int) -> None:
    mirror = Mirror(rig, windows=(None, None), rope=Rope.from_theta(32), chunk=chunk)
    parent = mirror.filled(380)
    stored, forks = mirror.stored(parent), [parent.fork() for _ in range(4)]
    forks[1].truncate(128)
    forks[2].truncate(150)
    forks[3].keep((0, 70), (75, 305))
    for counts in ((70, 1, 1, 1), (1, 3, 200, 20), (1, 1, 1, 1)):
        mirror.step(*zip(forks, counts, strict=True))
        mirror.manager.trim()
    mirror.still_holds(parent, stored, "a cache whose forks have aged")
    mirror.step((parent, 9))
    for sequence in (parent, *forks):
        mirror.verify(sequence)


@case("ageing", [("here", 150), ("from-reference", 400), ("to-reference", 400)], kv=INT4, quick=2)
def save_and_load(rig: Rig, way: str, length: int) -> None:
    def manager(reference: bool) -> Mirror:
        elsewhere: dict[str, Any] = {"backend": "reference"} if reference else {}
        return Mirror(rig, windows=(None, 350), rope=Rope.from_theta(32), **elsewhere)

    source, target = manager(way == "from-reference"), manager(way == "to-reference")
    saved, path = source.filled(400), Path(rig.closing.enter_context(TemporaryDirectory())) / "cache"
    saved.truncate(length)
    saved.cache.save(path)
    loaded = Tracked(target.manager.load(path), saved.tokens, saved.longest)
    target.still_holds(loaded, source.stored(saved), "a cache that was loaded")
    target.step((loaded, 7))
    target.verify(loaded)


@case("ageing", [*NOT_FINITE, "1e12", "1e30"], kv=INT4, quick=3)
def a_spoiled_token_spoils_no_other(rig: Rig, value: str) -> None:
    """Two sequences share an aged page, and only one of them has the tokens that end it."""
    mirror = Mirror(rig)
    spoiled, tokens = mirror.filled(100), mirror.draw(250)
    tokens.k[:, :20:2] = tokens.v[:, 1:20:2] = float(value)
    mirror.feed((spoiled, tokens))
    if value in NOT_FINITE:
        k, v = spoiled.cache.read(0)
        require(not np.isfinite([k[100:120:2], v[101:120:2]]).any(), f"an aged {value} has become finite")
    clean = spoiled.fork()
    clean.truncate(100)
    mirror.verify(clean)
    for count in (1, 200, 1):
        mirror.step((clean, count))
    mirror.verify(clean)


@case("ageing", [64, 26], kv=INT4)
def keys_with_an_offset(rig: Rig, dim: int) -> None:
    mirror = Mirror(rig, dim=dim)
    tokens, channels = mirror.draw(400), rig.rng.permutation(dim)[:4]
    tokens.k[..., channels] += np.float32(200)
    sequence = mirror.filled(tokens[:399], tokens[399:])
    spread, right = (
        x - np.isin(np.arange(dim), channels) * 200 for x in (sequence.cache.read(0)[0], tokens.k[0])
    )
    compare.close(spread, right, AGED_LIMIT, axes=STORED_AXES, what="what the keys have beside their offset")


@case("ageing", kv=INT4)
def out_of_memory(rig: Rig) -> None:
    mirror = Mirror(rig, windows=(None, 300))
    sequence = mirror.filled(255)
    for count in (1, 400):
        stored, faults, new = mirror.stored(sequence), rig.allocator.faults, mirror.draw(count)
        rig.each_allocation_failing(
            lambda: mirror.step((sequence, new)),  # noqa: B023
            lambda: mirror.still_holds(sequence, stored, "the cache after an allocation failed"),  # noqa: B023
        )
        require(rig.allocator.faults - faults >= 2, "aged pages were made without asking the allocator")
    mirror.verify(sequence)


@case("ageing", kv=INT4)
def in_a_program(rig: Rig) -> None:
    """A whole model's attention reads the aged pages as `attend` does."""
    sample = SmallLlama(32, seed=int(rig.rng.integers(2**32)))
    Twins(rig, sample, 2).follow([[255], [1], [1, 7], [70, 1], [1, 1]])
