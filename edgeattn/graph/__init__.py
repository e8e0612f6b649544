"""ONNX in, ONNX out: put `edgeattn.FusedAttention` where attention was, and describe it in a manifest.

Importing this package does not import onnx, and running the result needs only `edgeattn.program`.
"""

from pathlib import Path

from edgeattn.errors import desktop_packages
from edgeattn.program.fused import Fused

__all__ = ["VERSION", "fuse_decoder", "fuse_model"]

VERSION = 10
"""Goes up whenever `fuse_decoder` would write other bytes for the same model.

Models in the cache folder are then fused again, and saved conversations rebuild their keys. Prepared folders
open as before: what can be read is a matter of `manifest.VERSION`.
"""


def fuse_model(source: Path | bytes, *, lowers: bool = False) -> Fused:
    """Any model, with its inputs and outputs as they were but for the pasts and presents in the manifest.

    With `lowers`, it is also lowered to a program, if it can be.
    """
    with desktop_packages("fusing a model"):
        from edgeattn.graph.model import fuse
        from edgeattn.graph.source import refusing

    with refusing(source):
        return fuse(source, lowers=lowers)


def fuse_decoder(source: Path, target: Path) -> None:
    """Write the ONNX decoder `source`, fused and if possible lowered, into the empty folder `target`.

    The weights stay where they are, and the manifest says where that is.
    """
    with desktop_packages(f"fusing {source}"):
        from edgeattn.graph.decoder import fuse
        from edgeattn.graph.source import refusing

    with refusing(Path(source)):
        fused = fuse(Path(source))
    fused.write(Path(target))
