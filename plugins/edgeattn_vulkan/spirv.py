"""The compiled shaders, and the little that the host reads out of them."""

import functools
from typing import NamedTuple

import numpy as np

from edgeattn.files import installed_file
from edgeattn.gpu.device import Variant

_OP_NAME, _OP_DECORATE = 5, 71
_SPEC_ID, _BINDING = 1, 33


class Shader(NamedTuple):
    code: bytes
    constants: dict[str, int]
    """Each CONSTANT's id."""
    buffers: int


def file_name(variant: Variant) -> str:
    words = [str(value) if name.endswith("BITS") else name.lower() for name, value in variant.switches]
    return "-".join([variant.name, *words]) + ".spv"


@functools.cache
def load(name: str) -> Shader:
    code = installed_file("edgeattn_vulkan", f"shaders/{name}").read_bytes()
    words, at = np.frombuffer(code, "<u4").tolist(), 5
    names, ids, buffers = {}, {}, 0
    while at < len(words):
        count, opcode = divmod(words[at], 2**16)
        if opcode == _OP_NAME:
            names[words[at + 1]] = code[4 * (at + 2) : 4 * (at + count)].rstrip(b"\0").decode()
        elif opcode == _OP_DECORATE and words[at + 2] == _SPEC_ID:
            ids[words[at + 1]] = words[at + 3]
        elif opcode == _OP_DECORATE and words[at + 2] == _BINDING:
            buffers = max(buffers, words[at + 3] + 1)
        at += max(count, 1)
    return Shader(code, {names[target]: id_ for target, id_ in ids.items() if target in names}, buffers)
