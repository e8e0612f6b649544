"""The software drivers, made to behave as other devices do: smaller, discrete, wrong or crashing."""

import os
from dataclasses import replace

from edgeattn.errors import Unsupported
from edgeattn.gpu.device import Dispatch, load_driver

APIS = ("opencl", "vulkan")


class Altered:
    """A Driver. A child process finds it by its name in this module."""

    def __init__(self, api, *, on_build=None, on_dispatch=None, **description):
        self.api, self._on_build, self._on_dispatch, self._changes = api, on_build, on_dispatch, description

    @property
    def _real(self):
        return load_driver(f"edgeattn_{self.api}.driver")

    def describe(self):
        return [replace(self._real.describe()[0], **self._changes)]

    def source(self, variant):
        return self._real.source(variant)

    def open_device(self, index):
        device = self._real.open_device(index)
        device.description = self.describe()[0]
        build, record = device.build, device.record
        if self._on_build:
            device.build = lambda variant, binary: self._on_build(variant) or build(variant, binary)
        if alter := self._on_dispatch:
            device.record = lambda commands, timed: record(
                [alter(each) if isinstance(each, Dispatch) else each for each in commands], timed=timed
            )
        return device


def _crashing_on(*names):
    return lambda variant: os.abort() if variant.name in names else None


def _refusing_signed_dots(variant):
    if "INTEGER_DOT" in dict(variant.switches):
        raise Unsupported("internal compiler error")


def _ungrouping(*names, head_dim=None):
    """These kernels are told that there are no more heads than kv heads."""

    def alter(dispatch):
        if dispatch.kernel.variant.name not in names or head_dim not in (None, dispatch.args[8]):
            return dispatch
        return dispatch._replace(args=dispatch.args[4:8] + dispatch.args[4:])

    return alter


def _without_activations(dispatch):
    if dispatch.kernel.variant.name != "matmul":
        return dispatch
    return dispatch._replace(args=dispatch.args[:44] + bytes(4) + dispatch.args[48:])


def _without_the_last_key(dispatch):
    if dispatch.kernel.variant.name != "delta_rule":
        return dispatch
    return dispatch._replace(args=dispatch.args[:16] + bytes([dispatch.args[16] - 1]) + dispatch.args[17:])


def _failing_matmul_features(variant):
    switches = dict(variant.switches) if variant.name.startswith("matmul") else {}
    if "COOPERATIVE_MATRIX" in switches:
        os.abort()
    if "MIXED_DOT" in switches:
        raise Unsupported("internal compiler error")


def _wrong_with_signed_dots(dispatch):
    return (
        _without_activations(dispatch)
        if "INTEGER_DOT" in dict(dispatch.kernel.variant.switches)
        else dispatch
    )


small_opencl, small_vulkan = (Altered(api, threads=256, local_bytes=16384, features=()) for api in APIS)
cramped_opencl, cramped_vulkan = (Altered(api, unified=False, buffer_bytes=2**19) for api in APIS)
no_local_memory = Altered("vulkan", local_bytes=2200)
wrong = Altered("vulkan", features=(), on_dispatch=_ungrouping("merge"))
wrong_when_fused = Altered("vulkan", features=(), on_dispatch=_ungrouping("flash"))
wrong_for_heads_of_32 = Altered("vulkan", features=(), on_dispatch=_ungrouping("flash", head_dim=32))
wrong_matmuls = Altered("vulkan", on_dispatch=_without_activations)
wrong_delta_rule = Altered("vulkan", on_dispatch=_without_the_last_key)
faulty_desktop = Altered(
    "vulkan", vendor="amd", on_build=_failing_matmul_features, on_dispatch=_wrong_with_signed_dots
)
crashing = Altered("vulkan", features=(), on_build=_crashing_on("rearrange"))
crashing_when_fused = Altered("vulkan", features=(), on_build=_crashing_on("flash"))
refusing_signed_dots = Altered("vulkan", on_build=_refusing_signed_dots)
real_gpu = Altered("vulkan", software=False)
real_opencl = Altered("opencl", software=False)
real_but_wrong_gpu = Altered("vulkan", software=False, features=(), on_dispatch=_ungrouping("merge"))
