from collections import Counter
from dataclasses import asdict

import click

from edgeattn.cli import FAILED, _options
from edgeattn.cli._output import say, say_json, say_table
from edgeattn.cli._progress import ProgressBar
from edgeattn.errors import BadInput

_PROBLEMS_SHOWN = 20


@click.command("stress")
@_options.backend
@_options.kv()
@click.option("--model", metavar="MODEL", help="Run this model in place of made-up layers.")
@_options.weights
@_options.threads
@_options.as_json
def command(
    backend: str, kv: str, model: str | None, weights: str | None, threads: int | None, as_json: bool
) -> None:
    """Fail each allocation in a cache's life in turn. Exits 1 if a sequence changes or memory leaks."""
    from edgeattn import testing
    from edgeattn.plugin.choice import choose
    from edgeattn.testing import life
    from edgeattn_models.loading.find import find

    if weights is not None and model is None:
        raise BadInput("--weights says how a model is converted: add --model, or leave it out")
    backend = choose(backend, threads, []).name
    every = life.OPERATIONS + life.AGEING_OPERATIONS + life.PROGRAM_OPERATIONS + life.RECURRENT_OPERATIONS
    names, faults = [each.name for each in every], []
    with ProgressBar() as bar:
        fused = None if model is None else find(model, weights, progress=True).read(bar).fused
        try:
            for fault in testing.stress(backend, kv=kv, threads=threads, model=fused):
                faults.append(fault)
                bar("Injecting faults", names.index(fault.operation), len(names))
        except testing.Failure as failure:
            raise click.ClickException(str(failure)) from failure

    lost = [fault for fault in faults if fault.problem]
    injected, survived, leaked = len(faults), len(faults) - len(lost), sum(fault.leaked for fault in faults)
    if as_json:
        totals = {"injected": injected, "survived": survived, "leaked": leaked}
        say_json({"backend": backend, "kv": kv, "model": model} | totals | {"faults": [*map(asdict, faults)]})
    else:
        rows = [("operation", "injected", "survived")]
        for name, count in Counter(fault.operation for fault in faults).items():
            rows.append((name, str(count), str(count - sum(fault.operation == name for fault in lost))))
        say_table(rows, left=1)
        say()
        for fault in lost[:_PROBLEMS_SHOWN]:
            say(f"FAILED {fault.operation}, allocation {fault.allocation}: {fault.problem}")
        say(f"{backend}, {kv}: {injected} faults injected, {survived} survived, {leaked} bytes leaked")
    if lost:
        raise click.exceptions.Exit(FAILED)
