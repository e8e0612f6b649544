"""Results go to stdout, all else to stderr. Text from a model or a file cannot command a terminal."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from itertools import zip_longest
from typing import TextIO

# C0 but for tab and newline, DEL, C1, and the marks that reorder the rest of a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_line_is_open = False


def say(text: str = "", *, end: str = "\n") -> None:
    """Write a result."""
    global _line_is_open
    _line_is_open = not (text + end).endswith("\n")
    _write(sys.stdout, text + end)


def say_json(result: object) -> None:
    """JSON has no NaN or infinity, so those are null."""
    strict = json.loads(json.dumps(result, default=str), parse_constant=lambda _: None)
    say(json.dumps(strict, indent=2))


def say_table(rows: Sequence[Sequence[str]], *, left: int) -> None:
    """The first `left` columns are flush left. A row may stop short."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        cells = (f"{cell:{'<' if index < left else '>'}{widths[index]}}" for index, cell in enumerate(row))
        say("  ".join(cells).rstrip())


def note(text: str = "", *, end: str = "\n") -> None:
    """Write progress, figures or an error."""
    _write(sys.stderr, text + end)


def printable(text: str) -> str:
    """`text` with its control characters spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class NoteHandler(logging.Handler):
    """The library's warnings, one line each."""

    def emit(self, record: logging.LogRecord) -> None:
        # On a terminal, it may come in the middle of an answer's line.
        shared = _line_is_open and sys.stderr is not None and sys.stderr.isatty()
        note("\n" * shared + f"edgeattn: {record.getMessage()}")


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # closed before we started
        return
    encoding = stream.encoding or "utf-8"
    # Into a pipe too: `tee` or `head` may be all that stands before a terminal.
    stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
