"""Shapes and option mixes that no one thought of, on every instruction set of this machine."""

import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn.op import KV_TYPES, Rope
from edgeattn.testing.case import element_type
from edgeattn.testing.mirror import Mirror
from edgeattn.testing.rig import Rig
from edgeattn.testing.suites.paged import Batch
from edgeattn_cpu import library

pytestmark = pytest.mark.parametrize(
    ("backend", "isa"), [("reference", ""), *(("cpu", isa) for isa in library.instruction_sets())]
)

rigs = st.fixed_dictionaries(
    {"kv": st.sampled_from(KV_TYPES), "seed": st.integers(0, 2**32), "threads": st.integers(1, 5)}
)
# The limits are on a norm over many values, so the values of a row are never very few.
shapes = st.builds(
    lambda kv_heads, group, **dims: {"heads": kv_heads * group, "kv_heads": kv_heads, **dims},
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 7),
    dim=st.integers(2, 140),
    value_dim=st.integers(8, 140),
)
OPTIONS = ["causal", "scale", "window", "softcap", "alibi", "sinks", "output_scale"]
options = st.lists(st.sampled_from(OPTIONS), unique=True).map("+".join)


def on(isa):
    return mock.patch.dict(os.environ, EDGEATTN_CPU_ISA=isa)


@given(
    rig=rigs,
    shape=shapes,
    names=options,
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 80), st.integers(1, 400)),
    mask=st.sampled_from([None, "bool", "add"]),
    broadcast=st.tuples(*[st.booleans()] * 4),
)
def test_dense(backend, isa, rig, shape, names, sizes, mask, broadcast):
    batch, queries, keys = sizes
    with on(isa), Rig(backend, **rig) as rig:
        scores = rig.normal(*np.where(broadcast, 1, (batch, shape["heads"], queries, keys)))
        mask = {None: None, "bool": scores > -0.7, "add": scores}[mask]
        qkv = rig.qkv(queries, keys, batch=batch, **shape)
        rig.check_attention(*qkv, mask=mask, **rig.options(names, shape["heads"]))


@given(
    rig=rigs,
    names=options,
    heads=st.tuples(st.sampled_from([1, 2, 3, 8, 34]), st.integers(1, 5)),
    panels=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 900)),
    padding=st.integers(0, 300),
    dtype=st.sampled_from(["float32", "float16", "bfloat16", "float8_e4m3fn"]),
)
def test_a_decode_where_a_tokens_heads_lie_together(
    backend, isa, rig, names, heads, panels, sizes, padding, dtype
):
    (kv_heads, group), (queries, keys) = heads, sizes
    shape = {
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "dim": 16 * panels[0],
        "value_dim": 16 * panels[1],
    }
    with on(isa), Rig(backend, **rig | {"kv": "float16" if dtype == "float16" else "float32"}) as rig:
        q, *stored = rig.qkv(queries, keys, **shape)
        k, v = (rig.guarded(x.swapaxes(1, 2).astype(element_type(dtype))).swapaxes(1, 2) for x in stored)
        mask = (rig.normal(shape["heads"], 1, keys) > -1) & (np.arange(keys) >= padding)
        rig.check_attention(q, k, v, mask=mask, **rig.options(names, shape["heads"]))


@given(
    rig=rigs,
    names=options,
    lengths=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 300)), max_size=4),
    page_size=st.integers(1, 130),
    dtype=st.sampled_from(["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]),
)
def test_paged(backend, isa, rig, names, lengths, page_size, dtype):
    with on(isa), Rig(backend, **rig) as rig:
        Batch(rig, [*lengths, (2, 9)], page_size, dtype).check(**rig.options(names))


@given(
    rig=rigs,
    shape=shapes,
    names=options,
    windows=st.lists(st.none() | st.integers(37, 100), min_size=1, max_size=2),
    chunk=st.integers(1, 150),
    interleaved=st.none() | st.booleans(),
    steps=st.lists(st.tuples(st.integers(1, 90), st.integers(0, 3)), min_size=1, max_size=4),
)
def test_cached(backend, isa, rig, shape, names, windows, chunk, interleaved, steps):
    rope = None if interleaved is None else Rope.from_theta(shape["dim"], interleaved=interleaved)
    with on(isa), Rig(backend, **rig) as rig:
        mirror = Mirror(rig, **shape, windows=windows, chunk=chunk, rope=rope)
        sequences = [mirror.new(), mirror.new()]
        for counts in steps:
            mirror.step(*zip(sequences, counts, strict=True), **rig.options(names, shape["heads"]))
            sequences.reverse()
        for sequence in sequences:
            mirror.verify(sequence)
