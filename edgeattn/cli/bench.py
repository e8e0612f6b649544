from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from edgeattn.cli import FAILED, _options
from edgeattn.cli._output import note, say, say_json, say_table
from edgeattn.cli._progress import ProgressBar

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
    type=_options.words("int8", "float16", "float32"),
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
@_options.as_json
def command(model: str, picture: str | None, as_json: bool, **settings: Any) -> None:
    """Measure MODEL's speed and memory on this device, beside plain onnxruntime."""
    from edgeattn.bench.plot import plot, require_plottable
    from edgeattn.bench.survey import PLAIN, survey
    from edgeattn.files import as_path

    if path := picture is not None and as_path(picture):
        require_plottable(path)
    bar = ProgressBar()
    try:
        found = survey(model, progress=bar, **settings)
    finally:
        bar.clear()
    if as_json:
        say_json(_as_json(found))
    else:
        _show(found)
    failed = [each for each in found.results if each.failure]
    for each in failed:
        note(f"edgeattn: {each.contender} failed at {each.context} tokens: {each.failure}")
    if path and len(failed) < len(found.results):
        plot(found.results, f"{model}, {found.threads} threads", path)
    if any(each.contender != PLAIN for each in failed):
        raise click.exceptions.Exit(FAILED)


def _as_json(found: Survey) -> dict[str, Any]:
    data = asdict(found)
    for result, row in zip(found.results, data["results"], strict=True):
        if not result.failure:
            row.update(prefill=result.prefill, decode=result.decode)
    for name, row in data["profiles"].items():
        row["share_of_bandwidth"] = found.share_of_bandwidth(name)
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
