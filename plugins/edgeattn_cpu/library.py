"""The C library, and the structs of `kernels/cpu.h`, which explains their fields."""

import ctypes
import functools
import itertools
import struct
from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_void_p

from edgeattn import forks
from edgeattn.errors import Unsupported
from edgeattn.files import installed_file
from edgeattn.plugin.cores import forced_isa

ELEMENT_TYPES = ("int8", "float16", "float32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int4")
SEQUENCE = struct.Struct("qqqqP")


def fields(kind: type, names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, kind) for name in names.split())


class Isa(Structure):
    _fields_ = (("name", c_char_p), *fields(c_int64, "depth key_bias value_bias"))


class Slab(Structure):
    _fields_ = fields(c_int64, "type page_size values_at floats_at bytes")


class Foreign(Structure):
    _fields_ = (
        ("data", c_void_p),
        *fields(c_int64, "type page_size page slot head channel"),
        ("table", c_void_p),
        ("table_width", c_int64),
        ("descale", c_void_p),
    )


class CPool(Structure):
    _fields_ = (
        ("isa", c_void_p),
        *fields(c_int64, "threads kv_heads head_dim value_dim rotates"),
        *fields(Slab, "slab aged_slab"),
        *fields(c_void_p, "pages aged_pages sequences"),
        ("sequence_count", c_int64),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        *fields(Foreign, "foreign_keys foreign_values"),
    )


class CBinding(Structure):
    _fields_ = (
        ("pool", c_void_p),
        *fields(c_int64, "layer heads causal window"),
        *fields(c_double, "scale softcap output_scale"),
        *fields(c_void_p, "alibi sinks smoothing"),
        *fields(c_int64, "smoothing_sequence smoothing_layer"),
    )


@functools.cache
def load() -> ctypes.CDLL:
    """Calls into it release the GIL."""
    library = ctypes.CDLL(str(installed_file("edgeattn_cpu", "libedgeattn_cpu.so")))
    library.cpu_isa_at.argtypes, library.cpu_isa_at.restype = (c_int,), POINTER(Isa)
    library.cpu_scratch_bytes.argtypes, library.cpu_scratch_bytes.restype = (c_void_p,), c_int64
    library.cpu_attend.argtypes, library.cpu_attend.restype = (c_void_p, c_void_p), c_char_p
    library.cpu_age.argtypes, library.cpu_age.restype = (c_void_p, c_void_p, c_void_p, c_int64), None
    library.cpu_step_scratch_bytes.argtypes, library.cpu_step_scratch_bytes.restype = (c_void_p,), c_int64
    library.cpu_run.argtypes, library.cpu_run.restype = (c_void_p, c_void_p), c_char_p
    library.cpu_forget_threads.restype = None
    forks.in_every_child(library.cpu_forget_threads)
    return library


@functools.cache
def instruction_sets() -> dict[str, Isa]:
    """Those that this processor runs, fastest first."""
    found = itertools.takewhile(bool, map(load().cpu_isa_at, itertools.count()))
    return {isa.contents.name.decode(): isa.contents for isa in found}


def chosen_isa() -> Isa:
    """The fastest, unless EDGEATTN_CPU_ISA names another."""
    sets = instruction_sets()
    name = forced_isa() or next(iter(sets))
    if name not in sets:
        raise Unsupported(f"EDGEATTN_CPU_ISA is {name!r}, but this processor runs only {', '.join(sets)}")
    return sets[name]
