import click

from edgeattn.cli import _options
from edgeattn.cli._output import say, say_json
from edgeattn.cli._progress import ProgressBar


@click.command("prepare")
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder.")
@_options.weights
@_options.as_json
def command(model: str, output: str, weights: str | None, as_json: bool) -> None:
    """Write MODEL as one folder that runs on a phone.

    It is converted and fused here, so it needs no onnx package there.
    """
    from edgeattn.files import as_path
    from edgeattn.plugin.memory import format_bytes
    from edgeattn.text.folder import TextFiles
    from edgeattn_models.loading import prepared, preparing
    from edgeattn_models.loading.find import find

    folder = as_path(output)
    preparing.require_vacant(folder)  # before a download
    found = find(model, weights, progress=True)
    with found.snapshot.unchanged():
        TextFiles(found.folder).check()
    with ProgressBar() as bar:
        nbytes = preparing.write(found, folder, bar)
    if as_json:
        say_json({"folder": folder, "version": prepared.VERSION, "weights": found.weights, "nbytes": nbytes})
    else:
        say(f"wrote {format_bytes(nbytes)} to {folder}")
