"""Speed and memory against context, as a picture."""

from collections.abc import Sequence
from pathlib import Path

from edgeattn.bench.results import Measurements
from edgeattn.errors import BadInput, Unsupported

FORMATS = (".png", ".svg", ".pdf")
_PANELS = ("Prefill, tokens/s", "Decode, tokens/s", "Peak memory, MiB")


def require_plottable(path: Path) -> None:
    """For before the measuring, which takes minutes."""
    if path.suffix.lower() not in FORMATS:
        raise BadInput(f"{path} is no picture's name: end it in {', '.join(FORMATS)}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise Unsupported("a plot needs matplotlib: pip install matplotlib") from None


def plot(results: Sequence[Measurements], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    results = [each for each in results if each.failure is None]
    contexts = sorted({each.context for each in results})
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for name, marker in zip(dict.fromkeys(each.contender for each in results), "osD^vP*X" * 8, strict=False):
        own = sorted((each for each in results if each.contender == name), key=lambda each: each.context)
        rows = [(each.prefill, each.decode, each.peak_nbytes and each.peak_nbytes / 2**20) for each in own]
        for panel, values in zip(panels, zip(*rows, strict=True), strict=True):
            panel.plot([each.context for each in own], values, marker=marker, label=name)
    for panel, heading in zip(panels, _PANELS, strict=True):
        panel.set(title=heading, xlabel="Context, tokens", xscale="log")
        panel.set_ylim(bottom=0)
        panel.set_xticks(contexts, [f"{each:,}" for each in contexts])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].legend(frameon=False)
    figure.suptitle(title, parse_math=False)
    with rc_context({"svg.fonttype": "none"}):  # text stays text, and the file small
        figure.savefig(path, dpi=130)
