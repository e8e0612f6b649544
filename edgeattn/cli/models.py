from __future__ import annotations

from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING

import click

from edgeattn.cli import _options
from edgeattn.cli._output import note, say, say_json, say_table
from edgeattn.errors import BadInput, Error

if TYPE_CHECKING:
    from edgeattn_models.loading.housekeeping import Conversion


@click.command("models")
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@click.option("--remove", is_flag=True, help="Remove the conversions of each MODEL.")
@click.option("--all", "every", is_flag=True, help="With --remove: those of every model.")
@click.option(
    "--weights",
    type=_options.weight_types,
    help="Only the conversions to this type.",
)
@_options.as_json
def command(names: tuple[str, ...], remove: bool, every: bool, weights: str | None, as_json: bool) -> None:
    """List the converted models in the cache folder, or remove them.

    Downloads, prepared folders and your own files are never touched. A model is converted again when
    it is next used.
    """
    from edgeattn_models.loading.housekeeping import conversions

    if remove and every == bool(names):
        raise click.UsageError("--remove needs either a MODEL or --all.", click.get_current_context())
    found = [each for each in conversions() if weights in (None, each.weights)]
    for name in names:
        if not any(each.is_named(name) for each in found):
            kind = f"{weights} conversion" if weights else "conversion"
            raise BadInput(f"there is no {kind} of {name}: `edgeattn models` lists those that there are")
    chosen = [each for each in found if not names or any(map(each.is_named, names))]

    kept = [each for each in chosen if remove and not _removed(each)]
    done = [each for each in chosen if each not in kept]
    if as_json:
        say_json([asdict(each) for each in done])
    else:
        _show(done, removed=remove)
    if kept:
        raise click.exceptions.Exit(1)


def _removed(conversion: Conversion) -> bool:
    """One that must stay does not hold up the others."""
    try:
        conversion.remove()
    except Error as error:
        note(f"edgeattn: {error}")
        return False
    return True


def _show(conversions: list[Conversion], *, removed: bool) -> None:
    from edgeattn.plugin.memory import format_bytes
    from edgeattn_models.loading.conversions import models_folder

    rows = [
        (
            each.model,
            each.weights or "its own",
            datetime.fromtimestamp(each.last_used).date().isoformat(),
            each.folders[0].name,
            format_bytes(each.nbytes),
        )
        for each in conversions
    ]
    if rows:
        say_table([("model", "weights", "last used", "folder", "size"), *rows], left=4)
    total = format_bytes(sum(each.nbytes for each in conversions))
    say(f"removed {total} from {models_folder()}" if removed else f"{total} in {models_folder()}")
