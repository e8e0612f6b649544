"""The `edgeattn` command. Each public module here is one subcommand, which it defines as `command`.

`--help` imports them all, so each imports NumPy and the rest of edgeattn inside its function.
"""

import atexit
import gc
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from edgeattn.cli._output import NoteHandler, note
from edgeattn.errors import BadInput, Error, OverBudget, Unsupported

FAILED, MISTAKE, INTERRUPTED, CLOSED_PIPE = 1, 2, 130, 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
)
@click.version_option(package_name="edgeattn", message="edgeattn %(version)s")
def _group() -> None:
    """Run ONNX transformers with fused attention and a managed KV cache."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. Whatever is not a bug ends in one line on stderr."""
    if arguments is None:  # the process is ours, and would spend a tenth of a start looking for cycles
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    log, notes = logging.getLogger("edgeattn"), NoteHandler()
    log.addHandler(notes)
    try:
        code = _run(list(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:
        # Python flushes both streams again as it exits.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        code = CLOSED_PIPE
    finally:
        log.removeHandler(notes)
    sys.exit(code)


def explained(error: Exception) -> str:
    """Its message, with the argument that it is about spelled as a flag."""
    if name := getattr(error, "_about", None):
        flag, context = f"--{name.replace('_', '-')}", click.Context(_group)
        commands = (_group.get_command(context, each) for each in _group.list_commands(context))
        if any(flag in option.opts for command in commands if command for option in command.params):
            return str(error).replace(name, flag, 1)
    return str(error)


def _run(arguments: list[str]) -> int:
    try:
        with _group.make_context("edgeattn", arguments or ["--help"]) as context:
            _group.invoke(context)
    except click.exceptions.Exit as end:
        return end.exit_code
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "edgeattn"
        return _fail(f"{error.format_message()} See `{where} --help`.", MISTAKE)
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except (BadInput, Unsupported, OverBudget) as error:
        return _fail(explained(error), MISTAKE)
    except BrokenPipeError:
        raise
    except (Error, OSError) as error:
        return _fail(explained(error), FAILED)
    except MemoryError:
        return _fail("the system is out of memory: close other programs, or use a smaller model", FAILED)
    except (KeyboardInterrupt, click.Abort):
        return INTERRUPTED
    return 0


def _fail(message: str, code: int) -> int:
    note(f"edgeattn: {' '.join(message.splitlines())}")
    return code
