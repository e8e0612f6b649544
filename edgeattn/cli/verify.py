from dataclasses import asdict
from typing import Any

import click

from edgeattn.cli import FAILED, _options
from edgeattn.cli._output import say, say_json
from edgeattn.cli._progress import ProgressBar
from edgeattn.errors import BadInput

_LIMIT = click.FloatRange(min=0)


@click.command("verify")
@click.argument("model")
@_options.backend
@_options.kv(default=None)
@_options.weights
@_options.threads
@click.option("--tokens", type=int, default=48, show_default=True, metavar="N", help="The prompt's length.")
@click.option("--max-error", type=_LIMIT, metavar="E", help="As a share of the largest output.")
@click.option("--max-kl", type=_LIMIT, metavar="K", help="Of the next token's distribution, in nats.")
@_options.as_json
def command(model: str, weights: str | None, as_json: bool, **settings: Any) -> None:
    """Compare MODEL under edgeattn with plain onnxruntime, and exit with 1 if they differ.

    Without --kv the cache has the model's precision, and a language model is then tried with int8 too.
    Without a limit, one that suits the cache is chosen.
    """
    from edgeattn.ort.verification import verify
    from edgeattn.text.folder import TextFiles
    from edgeattn_models.loading.find import find
    from edgeattn_models.loading.source_model import SourceModel

    model_files = find(model, weights, progress=True)
    if not isinstance(model_files, SourceModel):
        raise BadInput(f"{model} is prepared, and plain onnxruntime cannot run that: name its original")
    with ProgressBar() as bar:
        path, files = model_files.onnx(bar)
    with model_files.snapshot.unchanged(), files.unchanged():
        verdict = verify(path, TextFiles(model_files.folder).config, **settings)
    if as_json:
        say_json(asdict(verdict))
    else:
        total = verdict.fused + verdict.left
        say(f"backend {verdict.backend}, {verdict.kv} cache, {verdict.fused} of {total} attentions fused")
        for stage in verdict.stages:
            tokens = "" if stage.kl is None else f"  KL {stage.kl:.1e}  same top token {stage.top_token:.0%}"
            say(f"{stage.name:12} error {stage.error:.1e}{tokens}{'' if stage.passed else '  too far'}")
        limits = {"error": verdict.max_error, "KL": verdict.max_kl}
        allowed = ", ".join(f"{name} up to {limit:g}" for name, limit in limits.items() if limit is not None)
        say(f"{'passed' if verdict.passed else 'FAILED'} ({allowed})")
    if not verdict.passed:
        raise click.exceptions.Exit(FAILED)
