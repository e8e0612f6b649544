"""Change a model's files as users, their tools and failing disks do."""

import json
import os

LARGE = {"intermediate_size": 2048}  # above the size that is hashed anew at every start


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def overwrite(path, place, content):
    """In place, keeping the file's size and date."""
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(place)
        stream.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_a_bit(path):
    content = path.read_bytes()
    middle = len(content) // 2
    overwrite(path, middle, bytes([content[middle] ^ 1]))
