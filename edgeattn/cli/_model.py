"""What `run` and `chat` share: the options of a model and of an answer, streaming, and the figures."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from edgeattn.cli import _options
from edgeattn.cli._output import note, say
from edgeattn.cli._progress import ProgressBar

if TYPE_CHECKING:
    from edgeattn.text.answer import Stats
    from edgeattn.text.model import Model
    from edgeattn.text.stream import Stream

_LOADING = ("backend", "kv", "weights", "threads", "budget", "on_full", "prefill_size")

_answering = _options.together(
    click.option("--system", metavar="TEXT", help="A system prompt."),
    click.option("--max-tokens", type=int, metavar="N", help="End an answer after this many tokens."),
    click.option("--temperature", type=float, metavar="T", help="0 takes the likeliest token."),
    click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens."),
    click.option("--min-p", type=float, metavar="P", help="Leave out tokens under P times the top chance."),
    click.option("--top-p", type=float, metavar="P", help="Sample from the likeliest that add up to P."),
    click.option("--repetition-penalty", type=float, metavar="R", help="Above 1, repeats get less likely."),
    click.option("--presence-penalty", type=float, metavar="P", help="Taken off each token once it is used."),
    click.option("--frequency-penalty", type=float, metavar="P", help="Taken off a token for each use."),
    click.option("--seed", type=int, metavar="N", help="Make sampling repeatable."),
    click.option("--stop", multiple=True, metavar="TEXT", help="End an answer before this. Repeatable."),
    click.option(
        "--stop-token", "stop_tokens", type=int, multiple=True, metavar="ID", help="Or at this token."
    ),
    click.option(
        "--speculate/--no-speculate",
        default=None,
        help="Check several guessed tokens in one step.  [default: on the CPU]",
    ),
)
loading = _options.together(
    _options.backend,
    _options.kv(),
    _options.weights,
    _options.threads,
    _options.budget,
    click.option(
        "--on-full",
        type=_options.words("error", "slide"),
        default="error",
        show_default=True,
        help="slide keeps the first tokens and the latest.",
    ),
    click.option("--prefill-size", type=int, metavar="N", help="How many tokens of a prompt a step reads."),
)
options = _options.together(_answering, loading)


@contextmanager
def loaded(name: str, flags: dict[str, Any]) -> Iterator[tuple[Model, dict[str, Any]]]:
    """The model, and the flags that are left for its answers."""
    from edgeattn.text.model import load
    from edgeattn.text.options import settle

    answering = {key: value for key, value in flags.items() if key not in _LOADING}
    settle(answering, {}, ())  # a wrong one should not wait for a download
    with ProgressBar() as bar, load(name, progress=bar, **{key: flags[key] for key in _LOADING}) as model:
        yield model, answering


def stream(answer: Stream) -> None:
    """Print an answer as it comes, its reasoning on stderr, and end its last line whatever happens."""
    is_reasoning = False
    try:
        for delta in answer.deltas():
            if delta.reasoning:
                note(delta.reasoning, end="")
                is_reasoning = True
            if delta.text:
                if is_reasoning:
                    note("\n")
                    is_reasoning = False
                say(delta.text, end="")
    finally:
        answer.close()
        if is_reasoning:
            note("")
        if answer.text[-1:] not in ("", "\n"):
            say()
    if answer.stats.finish == "context":
        note("edgeattn: the answer ends here, where the model's context is full")


def figures(model: Model, stats: Stats | None) -> str:
    from edgeattn.plugin.memory import format_bytes

    def part(name: str, tokens: int, rate: float | None) -> str:
        return f"{name} {tokens} token{'s' * (tokens != 1)}" + (f" at {rate:.1f} tokens/s" if rate else "")

    parts = [f"backend {model.report.backend}" + ", whole model" * model.report.whole_model]
    if stats is not None:
        parts.append(part("prompt", stats.prefilled_tokens, stats.prefill_rate))
        parts.append(part("answer", stats.answer_tokens, stats.decode_rate))
        if stats.drafted_tokens:
            parts.append(f"accepted {stats.accepted_tokens} of {stats.drafted_tokens} drafted")
    return " | ".join([*parts, f"cache {format_bytes(model.cache_nbytes)}"])
