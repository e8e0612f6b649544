"""A chat's messages, from a terminal with line editing or from a pipe."""

import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from edgeattn.cli._output import note
from edgeattn.errors import BadInput


def reader() -> Callable[[], str]:
    """What gives the next message, or raises EOFError."""
    if sys.stdin is None:
        raise BadInput("stdin is closed: chat needs it for your messages")
    if sys.stdin.isatty():
        line = _terminal()
    else:
        from edgeattn.text.reading import read_lines

        lines = read_lines(cast(io.BufferedReader, sys.stdin.buffer))

        def line(prompt: str) -> str:
            for text in lines:
                return text
            raise EOFError

    def read() -> str:
        text = line("> ")
        while text.endswith("\\"):
            try:
                text = f"{text[:-1]}\n{line('. ')}"
            except EOFError:
                break
        return text

    return read


def _terminal() -> Callable[[str], str]:
    with suppress(ImportError):  # the Windows console edits lines by itself
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    note("Type /help for the commands, and Ctrl-D to leave.")

    def line(prompt: str) -> str:
        try:
            if sys.stdout.isatty():
                return input(prompt)
            note(prompt, end="")
            return input()
        except UnicodeDecodeError:
            raise BadInput(
                f"that line is not {sys.stdin.encoding} text: check the terminal's encoding"
            ) from None
        except EOFError:
            note()
            raise

    return line
