"""Run the `edgeattn` command."""

import contextlib
import io
import re
import subprocess
import sys
from unittest import mock

import pytest

from edgeattn.cli import main


def edgeattn_here(*arguments, stdin=b""):
    """In this process, which is quick. Returns what `subprocess.run` would."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        main([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, end.value.code, out.getvalue(), err.getvalue())


def edgeattn_process(*arguments, **options):
    command = [sys.executable, "-m", "edgeattn", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **options)


@contextlib.contextmanager
def edgeattn_serving(*arguments, **options):
    """The process of `edgeattn serve`, and its port."""
    command = [sys.executable, "-m", "edgeattn", "serve", *map(str, arguments), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            said = ""
            while not (found := re.search(r"http://127.0.0.1:(\d+)/v1", said)):
                said += (line := process.stderr.readline())
                assert line, said
            yield process, int(found[1])
        finally:
            process.terminate()


def assert_mistake(result, *words):
    """One line that holds all of `words`, exit code 2 and no result."""
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result
    assert all(word in result.stderr for word in words), result.stderr
