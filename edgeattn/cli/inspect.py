from dataclasses import asdict

import click

from edgeattn.cli import _options
from edgeattn.cli._output import say, say_json
from edgeattn.cli._progress import ProgressBar


@click.command("inspect")
@click.argument("model")
@_options.weights
@_options.as_json
def command(model: str, weights: str | None, as_json: bool) -> None:
    """Show how each attention of MODEL is fused, or why it is not.

    MODEL is an .onnx file, a folder or a hub name.
    """
    from edgeattn.graph.inspection import describe, inspect, manifest_of
    from edgeattn.plugin.memory import format_bytes
    from edgeattn.text.folder import TextFiles
    from edgeattn_models.loading.find import find
    from edgeattn_models.loading.source_model import SourceModel

    model_files = find(model, weights, progress=True, embeds=None)
    with ProgressBar() as bar, model_files.snapshot.unchanged():
        if isinstance(model_files, SourceModel):
            manifest = manifest_of(model_files.onnx(bar)[0])
        else:
            manifest = model_files.read(bar).fused.manifest
        found = inspect(manifest, TextFiles(model_files.folder).config)
    if as_json:
        say_json(asdict(found))
        return
    for index, attention in enumerate(found.fused):
        say(f"{index:<3} {attention.name} ({attention.form}): {describe(attention)}")
    for left in found.left:
        say(f"not fused: {left.node}, because {left.reason}")
    say(f"{len(found.fused)} of {len(found.fused) + len(found.left)} attentions fused")
    if sizes := found.cache_bytes_per_token:
        say(f"cache per token: {', '.join(f'{format_bytes(size)} in {kv}' for kv, size in sizes.items())}")
    if found.state_bytes:
        say(f"recurrent state per sequence: {format_bytes(found.state_bytes)}")
    if found.context_length is not None:
        say(f"context: {found.context_length} tokens")
    say(
        f"a backend runs only the attention: {found.obstacle}"
        if found.obstacle
        else "the CPU or a GPU runs the whole model"
    )
    for warning in found.warnings:
        say(f"warning: {warning}; edgeattn follows the graph")
