import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from edgeattn.cli import FAILED, _options
from edgeattn.cli._output import note, say, say_json, say_table
from edgeattn.cli._progress import ProgressBar

if TYPE_CHECKING:
    from edgeattn.testing import Result

_OUTCOMES = ("failed", "passed", "declined", "skipped")
_FAILURES_SHOWN = 20


@click.command("check")
@click.argument("backend")
@click.option(
    "-k", "--only", multiple=True, metavar="TEXT", help="Cases with this in their name. Repeatable."
)
@_options.kv(None)
@click.option(
    "--quick/--full",
    default=None,
    help="A small sample of each feature, or the whole grid.  [default: full, but quick on a software GPU]",
)
@click.option("--list", "list_only", is_flag=True, help="Name the cases, and run none.")
@click.option("--seed", type=int, default=0, show_default=True, help="Seeds every input.")
@_options.threads
@_options.as_json
def command(
    backend: str,
    only: tuple[str, ...],
    kv: str | None,
    quick: bool | None,
    list_only: bool,
    seed: int,
    threads: int | None,
    as_json: bool,
) -> None:
    """Hold a backend to the float64 reference, feature by feature. Exits 1 if a case fails."""
    # The reference multiplies small matrices, and BLAS's idle threads would spin on the backend's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    from edgeattn import testing
    from edgeattn.plugin.choice import choose
    from edgeattn.plugin.registry import registry

    choice = choose(backend, threads, [])
    device = registry().probe(choice.backend.name).devices[choice.target.device]
    if quick is None and (quick := device.software and not only):
        note(f"{device.name} is a software driver, so this is the quick sample: --full runs every case")
    chosen = testing.cases(*only, kv=kv, quick=bool(quick))
    if list_only:
        names = [case.name for case in chosen]
        say_json(names) if as_json else say("\n".join(names))
        return

    results = []
    with ProgressBar(only_in_terminal=True) as bar:
        for result in testing.check(choice.name, chosen, seed=seed, threads=threads):
            results.append(result)
            bar("Checking", len(results), len(chosen))
    counts = Counter(result.outcome for result in results)
    if as_json:
        cases = [
            {"name": each.case.name, "feature": each.case.feature, "kv": each.case.kv}
            | {"outcome": each.outcome, "reason": each.reason}
            for each in results
        ]
        about = {"backend": choice.name, "device": device.name, "seed": seed, "quick": quick}
        say_json(about | dict.fromkeys(_OUTCOMES, 0) | dict(counts) | {"cases": cases})
    else:
        _say_table(results)
        _say_reasons(results)
        sample = ", quick sample" if quick else ""
        say(f"\n{choice.name} ({device.name}){sample}: {_tally(results)}")
    if counts["failed"]:
        raise click.exceptions.Exit(FAILED)


def _tally(results: Iterable["Result"]) -> str:
    counts = Counter[str](result.outcome for result in results)
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in _OUTCOMES if counts[outcome]) or "-"


def _say_table(results: Sequence["Result"]) -> None:
    kvs = list(dict.fromkeys(each.case.kv for each in results))
    rows = [["feature", *kvs]]
    for feature in sorted({each.case.feature for each in results}):
        own = [each for each in results if each.case.feature == feature]
        rows.append([feature, *(_tally(each for each in own if each.case.kv == kv) for kv in kvs)])
    say_table(rows, left=len(rows[0]))


def _say_reasons(results: Sequence["Result"]) -> None:
    not_run = Counter((each.outcome, each.reason) for each in results if each.outcome in _OUTCOMES[2:])
    lines = [f"{count} {outcome}: {reason}" for (outcome, reason), count in not_run.items()]
    failed = [each for each in results if each.outcome == "failed"]
    lines += [f"FAILED {each.case}: {each.reason}" for each in failed[:_FAILURES_SHOWN]]
    if len(failed) > _FAILURES_SHOWN:
        lines.append(f"and {len(failed) - _FAILURES_SHOWN} more failures, which --json lists")
    if lines:
        say("\n" + "\n".join(lines))
