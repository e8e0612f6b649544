from __future__ import annotations

import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgeattn.cli import FAILED, _options
from edgeattn.cli._output import note, say, say_json, say_table
from edgeattn.cli._progress import ProgressBar
from edgeattn.errors import BadInput

if TYPE_CHECKING:
    from edgeattn.bench.profile import Profile
    from edgeattn.bench.survey import Survey

_WORTH_LISTING = 0.005  # of a phase's time


@click.command("bench")
@click.argument("model")
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME",
    help="Repeatable.  [default: the CPU and each real GPU]",
)
@click.option(
    "--kv",
    "kvs",
    type=_options.kv_types,
    multiple=True,
    default=("int8", "float16"),
    show_default=True,
    help="Repeatable.",
)
@click.option(
    "--context",
    "contexts",
    type=int,
    multiple=True,
    metavar="N",
    help="Tokens in the prompt. Repeatable.  [default: 128, 2048]",
)
@click.option("--tokens", type=int, default=32, show_default=True, metavar="N", help="How many to decode.")
@click.option("--rounds", type=int, default=3, show_default=True, metavar="N")
@_options.weights
@_options.threads
@click.option("--profile", "profiled", is_flag=True, help="Time each kernel too, at the longest context.")
@click.option("--plot", "picture", metavar="FILE", help="Draw speed and memory, as .png, .svg or .pdf.")
@click.option(
    "--report", metavar="FILE", help="Check and profile each backend too, and write all of it there as JSON."
)
@_options.as_json
def command(model: str, picture: str | None, report: str | None, as_json: bool, **settings: Any) -> None:
    """Measure MODEL's speed and memory on this device, beside plain onnxruntime.

    MODEL may also be a shape, which gets random weights and needs no download: smollm2-135m, smollm2-360m,
    llama-3.2-1b, lfm2.5-350m, qwen3.5-0.8b or gemma-4-e2b.
    """
    from edgeattn.bench.plot import plot, require_plottable
    from edgeattn.bench.survey import PLAIN, survey
    from edgeattn.files import writing_file

    if path := picture is not None and _output_path(picture):
        require_plottable(path)
    settings["profiled"] |= report is not None
    # The report is opened first, so that a path that cannot be written wastes no measuring.
    with (
        nullcontext() if report is None else writing_file(_output_path(report)) as stream,
        ProgressBar() as bar,
    ):
        found = survey(model, checked=report is not None, progress=bar, **settings)
        if stream:
            stream.write(json.dumps(_as_json(found), indent=1).encode())
    if as_json:
        say_json(_as_json(found))
    else:
        _show(found)
    failed = [each for each in found.results if each.failure]
    for each in failed:
        note(f"edgeattn: {each.contender} failed at {each.context} tokens: {each.failure}")
    if path and len(failed) < len(found.results):
        plot(found.results, f"{model}, {found.threads} threads", path)
    if any(each.contender != PLAIN for each in failed) or any(x.failures for x in found.checks.values()):
        raise click.exceptions.Exit(FAILED)


def _output_path(given: str) -> Path:
    from edgeattn.files import as_path

    path = as_path(given)
    if path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"cannot write {path}: name a file in a folder that exists")
    return path


def _as_json(found: Survey) -> dict[str, Any]:
    from edgeattn.plugin.registry import backends

    data = asdict(found)
    if found.checks:
        data["backends"] = [asdict(each) for each in backends()]
    for result, row in zip(found.results, data["results"], strict=True):
        if not result.failure:
            row.update(prefill=result.prefill, decode=result.decode)
    for name, row in data["profiles"].items():
        row["share_of_bandwidth"] = found.share_of_bandwidth(name)
        row["share_of_compute"] = found.share_of_compute(name)
    return data


def _show(found: Survey) -> None:
    from edgeattn.bench.results import with_spread
    from edgeattn.bench.survey import PLAIN

    processor, *versions = (" ".join(pair).removeprefix("processor ") for pair in found.machine.items())
    say(", ".join([processor, f"{found.threads} threads", *versions]))
    plain = {each.context: each for each in found.results if each.contender == PLAIN and not each.failure}
    rows = [["context", "", "prefill, tokens/s", "ratio", "decode, tokens/s", "ratio", "peak MiB"]]
    for each in found.results:
        cells = ["failed"]
        if not each.failure:
            other = plain.get(each.context)
            cells = [
                with_spread(each.prefill_rates),
                f"{each.prefill / other.prefill:.2f}x" if other else "",
                with_spread(each.decode_rates),
                f"{each.decode / other.decode:.2f}x" if other else "",
                f"{each.peak_nbytes / 2**20:.0f}" if each.peak_nbytes else "",
            ]
        rows.append([str(each.context), each.contender, *cells])
    say_table(rows, left=2)
    for name, profile in found.profiles.items():
        say(f"\n{name} at {found.results[-1].context} tokens")
        _show_profile(profile, found.share_of_bandwidth(name))
        if (share := found.share_of_compute(name)) is not None:
            best = max(profile.peak, key=profile.peak.__getitem__)
            say(
                f"A token of the prompt takes {profile.multiply_adds / 1e6:,.0f} million multiply-adds: "
                f"{share:.0%} of the {profile.peak[best] / 1e9:,.0f} billion a second that {best} gives."
            )
        for build in (build for build, count in profile.spills.items() if count):
            say(f"The driver's compiler spills registers in {build}")
    for name, checks in found.checks.items():
        tally = ", ".join(f"{count} {outcome}" for outcome, count in checks.outcomes.items())
        say("\n".join([f"\nChecks of {name}: {tally}", *checks.failures]))


def _show_profile(profile: Profile, share: float) -> None:
    from edgeattn.plugin.memory import format_bytes

    for place in ("host", "device"):
        phases = [getattr(phase, place) for phase in (profile.decode, profile.prefill)]
        shares = [
            {name: each / (sum(times.values()) or 1) for name, each in times.items()} for times in phases
        ]
        listed = {name: None for some in shares for name, each in some.items() if each >= _WORTH_LISTING}
        rows = [[f"on the {place}", "decode, µs a token", "share", "prefill, µs a token", "share"]]
        for name in listed:
            pairs = zip(phases, shares, strict=True)
            cells = ((f"{times.get(name, 0) * 1e6:.1f}", f"{some.get(name, 0):.0%}") for times, some in pairs)
            rows.append([name, *(cell for pair in cells for cell in pair)])
        if listed:
            say_table(rows, left=1)
    weights, cache, bandwidth = profile.weight_nbytes, profile.cache_nbytes, profile.bandwidth
    say(
        f"A token reads {format_bytes(weights)} of weights and {format_bytes(cache)} of cache: "
        f"{share:.0%} of the {bandwidth / 1e9:.1f} GB/s that the memory was measured to give."
    )
