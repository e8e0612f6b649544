"""Progress on stderr."""

from __future__ import annotations

import sys
import time

from edgeattn.cli._output import note

_WORTH_SHOWING = 0.5  # seconds


class ProgressBar:
    """One line on stderr for work that takes a while: redrawn in a terminal, else written once."""

    def __init__(self, *, only_in_terminal: bool = False) -> None:
        self._logs = not only_in_terminal
        self._label, self._done, self._since, self._shown = "", 0, 0.0, ""
        self._is_closed = False

    def __call__(self, label: str, done: int, total: int) -> None:
        if self._is_closed:
            return
        if label != self._label or done < self._done:
            self.clear()
            self._label, self._since = label, time.monotonic()
        self._done = done
        if done >= total:
            self.clear()
        elif sys.stderr and sys.stderr.isatty():
            line = f"{label} [{'#' * (20 * done // total):20}] {100 * done // total}%"
            if line != self._shown:
                self._draw(line)
        elif self._logs and not self._shown and time.monotonic() - self._since > _WORTH_SHOWING:
            self._shown = f"{label} ..."
            note(self._shown)

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()
        self._is_closed = True

    def clear(self) -> None:
        if self._shown and sys.stderr.isatty():
            self._draw("")
        self._label = self._shown = ""

    def _draw(self, line: str) -> None:
        sys.stderr.write(f"\r{' ' * len(self._shown)}\r{line}")
        sys.stderr.flush()
        self._shown = line
