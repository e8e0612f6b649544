"""The files that an ONNX graph keeps its weights in, found without the onnx package."""

import mmap
import re
from pathlib import Path

from edgeattn_models.formats import check_file
from edgeattn_models.layout import inside

# A tensor's external_data entry (field 13) whose key is "location", up to the length of its value:
#   6a <length> 0a 08 "location" 12 <length> <value>
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")
_ENTRY = re.compile(rb"\x6a(?:[\x01-\x7f]|[\x80-\xff][\x01-\x7f])\Z")


def external_files(graph: Path) -> list[str]:
    """Their names, relative to the graph's folder."""
    names = set()
    with (
        check_file(graph).open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        for start, end, length in [(m.start(), m.end(), m[1]) for m in _LOCATION.finditer(data)]:
            if _ENTRY.search(data[max(start - 3, 0) : start]):
                size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(length))
                names.add(data[end : end + size].decode(errors="replace"))
    return sorted(inside(name, graph) for name in names)
