from pathlib import Path

import click

from edgeattn.cli import _options
from edgeattn.cli._output import note, say, say_json
from edgeattn.cli._progress import ProgressBar


@click.command("prepare")
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder.")
@_options.weights
@_options.as_json
def command(model: str, output: str, weights: str | None, as_json: bool) -> None:
    """Write MODEL, a language or an embedding model, as one folder that runs on a phone.

    It is converted and fused here, so it needs no onnx package there.
    """
    from edgeattn.files import as_path
    from edgeattn.plugin.memory import format_bytes
    from edgeattn.text.embedder import EmbeddingFiles
    from edgeattn.text.folder import TextFiles
    from edgeattn_models.loading import prepared, preparing
    from edgeattn_models.loading.find import find

    folder = as_path(output)
    preparing.require_vacant(folder)  # before a download
    found = find(model, weights, progress=True, embeds=None)
    with ProgressBar() as bar:
        with found.snapshot.unchanged():  # a fault should show here, and not on the phone
            if found.embeds:
                EmbeddingFiles(found.folder, found.read(bar).fused.manifest)
            else:
                TextFiles(found.folder).check()
        nbytes = preparing.write(found, folder, bar)
    if reason := _why_onnxruntime(folder):
        note(f"edgeattn: {folder} will need onnxruntime wherever it runs, since {reason}")
    if as_json:
        say_json({"folder": folder, "version": prepared.VERSION, "weights": found.weights, "nbytes": nbytes})
    else:
        say(f"wrote {format_bytes(nbytes)} to {folder}")


def _why_onnxruntime(folder: Path) -> str | None:
    """None if a backend that runs whole models needs nothing else for this folder."""
    from edgeattn.decode.encoder import encoder_feeds
    from edgeattn.program.fused import Fused

    fused = Fused.read(folder)
    manifest = fused.manifest
    if manifest.obstacle is not None:
        return f"no backend can run the whole model: {manifest.obstacle}"
    if (manifest.generation.feeds if manifest.generation else encoder_feeds(fused)) is not None:
        return None
    if any(each.mask != "none" for each in manifest.attentions):
        return "its graph computes a mask or a bias for attention at each step"
    return "its graph computes positions, angles or embeddings in a way that edgeattn cannot follow"
