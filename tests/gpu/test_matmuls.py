"""The matmul kernels: each arithmetic, the groups of a decode, and what happens when a variant fails."""

import logging
import os
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest

import gpus
from edgeattn.gpu.device import Vendor
from edgeattn.gpu.model import selection
from edgeattn.gpu.model.commands import CommandWriter, Placed
from edgeattn.gpu.model.packing import Stack
from edgeattn.gpu.model.tiling import KINDS, Arithmetic, MatMulKind, arithmetics, tiles
from edgeattn.gpu.model.trial import ProgramTrial
from edgeattn.gpu.model.weights import Piece
from edgeattn.gpu.tiling import ROLES
from edgeattn.program.interpreter import interpret
from edgeattn.program.ops import Input, MatMul
from edgeattn.program.weights import Blocks, Matrix, TensorRef

SLOW = pytest.mark.slow
INT4, INT8 = MatMulKind(4, True, True), MatMulKind(8, True, True)


def first_tiles(gpu, kind, arithmetic):
    """A phone's with this arithmetic. No decode has cooperative matrices, so that gets its default."""
    hardware = replace(gpu.description, software=False)
    every = {role: tiles(kind, role, hardware) for role in ROLES}
    chosen = {role: next((x for x in xs if x.arithmetic == arithmetic), xs[0]) for role, xs in every.items()}
    assert chosen["prefill"].arithmetic == arithmetic
    return chosen


def _cases():
    quick = [(INT4, "integer_dot"), (MatMulKind(8, False, True), "integer_dot")]
    everything = SimpleNamespace(vendor="other", features=get_args(Arithmetic))
    for kind in KINDS:
        for arithmetic in arithmetics(kind, everything):
            marks = () if (kind, arithmetic) in quick else SLOW
            yield pytest.param(kind, arithmetic, marks=marks, id=f"{tuple(kind)}-{arithmetic}")


@pytest.mark.parametrize(("kind", "arithmetic"), list(_cases()))
def test_each_arithmetic_agrees_with_float64(kind, arithmetic):
    gpu = gpus.need("vulkan").gpu(0)
    ProgramTrial(gpu, kind, first_tiles(gpu, kind, arithmetic)).check()


@pytest.mark.parametrize("kind", [INT4, pytest.param(MatMulKind(16, True, False), marks=SLOW)], ids=str)
def test_a_subgroup_may_be_wider_than_a_cooperative_matrix(kind, monkeypatch):
    """As on AMD and NVIDIA. The software driver has matrices only where the two are equal."""
    gpu = gpus.need("vulkan").gpu(0)
    monkeypatch.setattr(gpu, "description", replace(gpu.description, subgroup_size=16))
    ProgramTrial(gpu, kind, first_tiles(gpu, kind, "cooperative_matrix")).check(wide=200, counts=[67])


@SLOW
@pytest.mark.parametrize("role", ROLES)
def test_every_tile_that_the_tuner_may_try_is_right(role):
    gpu = gpus.need("vulkan").gpu(0)
    for tile in tiles(INT4, role, gpu.description):
        ProgramTrial(gpu, INT4, {role: tile}).check(wide=8300, counts=[1 if role == "decode" else 67])


@SLOW
@pytest.mark.skipif("EDGEATTN_TEST_INTEL" not in os.environ, reason="it is opt-in: see docs/testing.md")
@pytest.mark.parametrize("bits", [4, 8])
def test_opencl_s_arithmetics_work_on_intel_s_runtime(bits):
    output = gpus.workload(
        "opencl", "rounded_matmuls", bits, OCL_ICD_VENDORS=os.environ["EDGEATTN_TEST_INTEL"]
    )
    assert gpus.features_in(output) == {"mixed_dot", "integer_dot", "fp16", "float32"}


@pytest.mark.parametrize(
    "arithmetic",
    ["integer_dot", "cooperative_matrix", *(pytest.param(x, marks=SLOW) for x in ("mixed_dot", "fp16"))],
)
@pytest.mark.parametrize("rows", [3, 6])
def test_rounding_keeps_outliers_zeros_and_nans(arithmetic, rows):
    gpu = gpus.need("vulkan").gpu(0)
    trial = ProgramTrial(gpu, INT4, first_tiles(gpu, INT4, arithmetic))
    ops = {"x": Input("x", 256), "y": MatMul("x", (trial.matrix(64, 256),), quantizes_activations=True)}
    x = np.random.default_rng(0).standard_normal((rows, 256), np.float32)
    x[0, 77], x[1], x[2, 200] = 8e5, 0, np.nan
    with closing(trial.compiled(ops, ["y"])) as executable:
        y = executable.run(0, {"x": x}, [])["y"]
    right = interpret(ops, trial._files, {"x": x})["y"]
    assert np.linalg.norm(y[0] - right[0]) < 2e-3 * np.linalg.norm(right[0])
    assert not y[1].any() and np.isnan(y[2]).all()
    np.testing.assert_allclose(y[3:], right[3:], atol=0.05)


def decode_dispatch(tile, inputs, outputs, *, normed, gated):
    """Of a 4-bit matmul whose weights are nowhere, and their bytes."""
    nowhere = TensorRef("", 0, "uint8", (0,))
    stack = Stack(
        (Matrix(nowhere, inputs, 0, outputs, blocks=Blocks(4, 32, nowhere, 8)),) * (1 + gated), gated
    )
    op = MatMul(
        "x", stack.matrices, gain=nowhere if normed else None, gated=gated, quantizes_activations=True
    )
    weights = SimpleNamespace(buffers=[None], matmul=lambda _: [Piece(stack, 0, 0, outputs, 0, 0, 0, 0)])
    placed = {"x": Placed(inputs, [range(1)], [None]), "y": Placed(outputs, [range(1)], [None])}
    writer = CommandWriter(SimpleNamespace(matmul={(INT4, "decode"): (tile, None)}), weights, placed)
    (work,) = writer.tokenwise("y", op)
    return work.commands[0], (1 + gated) * outputs * inputs * (4 + 1) / 8


@pytest.mark.parametrize("vendor", get_args(Vendor))
@pytest.mark.parametrize(
    ("hidden", "qkv", "wide", "vocabulary", "least"),
    [(576, 960, 1536, 49152, 18), (2048, 3072, 8192, 128256, 64)],
    ids=["SmolLM2-135M", "Llama 3.2 1B"],
)
def test_a_decode_has_many_groups_which_read_little_else(vendor, hidden, qkv, wide, vocabulary, least):
    device = replace(gpus.need("vulkan").gpu(0).description, software=False, vendor=vendor)
    for inputs, outputs, normed, gated in [
        (hidden, qkv, True, False),
        (hidden, hidden, False, False),
        (hidden, wide, True, True),
        (wide, hidden, False, False),
        (hidden, vocabulary, True, False),
    ]:
        tile = tiles(INT4, "decode", device)[0]
        dispatch, nbytes = decode_dispatch(tile, inputs, outputs, normed=normed, gated=gated)
        groups = np.prod(dispatch.groups)
        assert groups >= least and groups * 4 * inputs * (1 + normed) <= 0.3 * nbytes


def chosen_arithmetics(backend, kind):
    gpu = backend.gpu(0)
    found = selection._search(gpu, backend._selector(0, gpu.description), kind).best
    return {tile.arithmetic for tile in found.values()}


def test_a_variant_that_crashes_does_not_build_or_is_wrong_gives_way(monkeypatch, caplog):
    with caplog.at_level(logging.WARNING):
        assert chosen_arithmetics(gpus.register(monkeypatch, "faulty_desktop"), INT8) == {"fp16"}
    assert "8-bit matmuls with fp16, because mixed_dot failed: internal compiler error" in caplog.text
    assert "integer_dot failed: gate of 1 rows" in caplog.text
    assert "cooperative_matrix failed: the driver crashed" in caplog.text


@SLOW
def test_the_baseline_can_be_asked_for(monkeypatch):
    assert chosen_arithmetics(gpus.need("vulkan"), INT4) == {"mixed_dot"}
    monkeypatch.setenv("EDGEATTN_GPU_KERNELS", "baseline")
    assert chosen_arithmetics(gpus.need("vulkan"), INT4) == {"float32"}


@pytest.mark.parametrize("vendor", get_args(Vendor))
def test_nothing_is_rounded_unless_the_graph_allows_it(vendor):
    device = replace(gpus.need("vulkan").gpu(0).description, software=False, vendor=vendor)
    for kind in (MatMulKind(bits, True, False) for bits in (4, 8, 32)):
        assert {tile.arithmetic for role in ROLES for tile in tiles(kind, role, device)} == {"float32"}
