"""A fused graph with its manifest and its program, and the files that hold them."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from edgeattn.errors import BadInput, Unsupported
from edgeattn.program.manifest import VERSION, Manifest
from edgeattn.program.ops import Program
from edgeattn.program.typed import parse

GRAPH_FILE, MANIFEST_FILE = "fused.onnx", "manifest.json"
PROGRAM_FILE, CONSTANTS_FILE = "program.json", "program.bin"
_DAMAGED = (ValueError, TypeError, KeyError, RecursionError)


class Lowered(NamedTuple):
    """A program as it is stored. Only a backend that can run it pays for parsing it."""

    json: bytes
    constants: bytes

    @classmethod
    def of(cls, program: Program, constants: bytes) -> "Lowered":
        return cls(json.dumps(dataclasses.asdict(program)).encode(), constants)

    def program(self) -> Program:
        try:
            program: Program = parse(Program, json.loads(self.json))
        except _DAMAGED as error:
            raise BadInput(f"{PROGRAM_FILE} is damaged ({error}): prepare the model again") from None
        return program


@dataclass(frozen=True)
class Fused:
    graph: bytes
    manifest: Manifest
    lowered: Lowered | None = None

    def shape_digest(self) -> str:
        """Of what it computes. The weights' values count only if the graph holds them."""
        content = hashlib.sha256(self.lowered.json if self.lowered else self.graph)
        content.update(repr(self.manifest.attentions).encode())
        return content.hexdigest()

    def write(self, folder: Path) -> None:
        (folder / GRAPH_FILE).write_bytes(self.graph)
        (folder / MANIFEST_FILE).write_text(json.dumps(dataclasses.asdict(self.manifest)), "utf-8")
        for name, content in zip((PROGRAM_FILE, CONSTANTS_FILE), self.lowered or (), strict=False):
            (folder / name).write_bytes(content)

    @classmethod
    def read(cls, folder: Path) -> "Fused":
        path = folder / MANIFEST_FILE
        try:
            graph, data = (folder / GRAPH_FILE).read_bytes(), json.loads(path.read_bytes())
            if data["version"] > VERSION:
                raise Unsupported(
                    f"{path} has version {data['version']!r}, and this edgeattn reads up to {VERSION}: "
                    "update edgeattn"
                )
            manifest: Manifest = parse(Manifest, data)
            lowered = None
            if manifest.obstacle is None:
                lowered = Lowered(*((folder / name).read_bytes() for name in (PROGRAM_FILE, CONSTANTS_FILE)))
        except OSError as error:
            raise BadInput(
                f"cannot read {error.filename} ({error.strerror}): prepare the model again"
            ) from None
        except _DAMAGED as error:
            raise BadInput(f"{path} is damaged ({error}): prepare the model again") from None
        weights_folder = str((folder / manifest.weights_folder).absolute())
        return cls(graph, dataclasses.replace(manifest, weights_folder=weights_folder), lowered)
