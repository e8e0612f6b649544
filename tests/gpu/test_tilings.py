"""The fused attention kernel as each vendor's GPUs get it, on the software driver."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

import gpus
from edgeattn.gpu import plan as planning
from edgeattn.gpu.attention import AttentionKernels, first_that_builds
from edgeattn.gpu.device import Vendor
from edgeattn.gpu.slices import cut
from edgeattn.gpu.tiling import ROLES, Shape, tilings
from edgeattn.gpu.trial import Trial
from edgeattn.op import AttentionSpec
from edgeattn.plugin import SequencePlan, StepPlan

SLOW = pytest.mark.slow
GPUS = {
    "adreno-750": {"vendor": "qualcomm", "features": ("mixed_dot",)},
    "adreno-618": {"vendor": "qualcomm", "features": ()},
    "mali": {"vendor": "arm", "features": ("integer_dot",)},
    "desktop": {"vendor": "amd", "features": ("integer_dot",)},
}


def gpu_like(monkeypatch, **fields):
    gpu = gpus.need("vulkan").gpu(0)
    monkeypatch.setattr(gpu, "description", replace(gpu.description, software=False, **fields))
    return gpu


def _cases():
    shapes = [
        Shape("int8", 64, *heads) for heads in ((3, 64, 64), (7, 128, 128), (8, 256, 256), (8, 512, 512))
    ]
    shapes += [Shape("int8", 16, 20, 80, 48), Shape("float16", 64, 4, 512, 512)]
    shapes += [Shape("int4", 64, 3, 64, 64), Shape("int4", 32, 8, 512, 512)]
    quick = [("adreno-750", shapes[3]), ("mali", shapes[0])]
    for case in ((name, shape) for name in GPUS for shape in shapes):
        yield pytest.param(*case, marks=() if case in quick else SLOW, id=f"{case[0]}-{tuple(case[1])}")


@pytest.mark.parametrize(("name", "shape"), list(_cases()))
def test_each_vendor_s_default_agrees_with_float64(name, shape, monkeypatch):
    gpu = gpu_like(monkeypatch, **GPUS[name])
    Trial(gpu, shape, first_that_builds(gpu, shape, gpu.description.features)).check()


@SLOW
@pytest.mark.parametrize("name", ["adreno-750", "mali", "desktop"])
def test_every_tiling_that_the_tuner_may_try_is_right(name, monkeypatch):
    gpu, shape = gpu_like(monkeypatch, **GPUS[name]), Shape("int8", 64, 4, 64, 64)
    decodes, prefills = (tilings(shape, role, gpu.description, gpu.description.features) for role in ROLES)
    for place in range(1, max(len(decodes), len(prefills))):
        tiled = {"decode": decodes[place % len(decodes)], "prefill": prefills[place % len(prefills)]}
        Trial(gpu, shape, AttentionKernels(gpu, shape, tiled)).check()


@pytest.mark.parametrize("vendor", get_args(Vendor))
def test_a_decode_of_smollm2_over_1024_keys_has_48_live_groups(vendor, monkeypatch):
    gpu, spec = gpu_like(monkeypatch, vendor=vendor), AttentionSpec(9, 3, 64, 64, 0.125, "int8", True)
    monkeypatch.setattr(gpu, "kernel", lambda variant: None)
    kernels = first_that_builds(gpu, Shape("int8", 64, 3, 64, 64), gpu.description.features)
    (parts,) = cut(StepPlan((SequencePlan(1, 1, 1024, 0, np.arange(16, dtype=np.int32)),)), lambda *_: 0, 64)
    plan = planning.make(parts, spec, kernels.grain, (16, 2**20), None)
    (launch,) = plan.outline.launches
    block = planning.QueryBlock(*plan.words[launch.tasks_at :][: len(planning.QueryBlock._fields)])
    live = len(range(block.begin, block.end, block.span))
    assert live <= launch.splits and live * launch.blocks * spec.kv_heads >= 48
