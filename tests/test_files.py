"""Files that are replaced whole."""

import os
import subprocess
import sys

import pytest

from edgeattn.files import writing_file

_WRITE = """
import pathlib, sys
from edgeattn.files import writing_file

with writing_file(pathlib.Path(sys.argv[1])) as stream:
    stream.write(bytes(2**20))
    input("\\n")
"""


def write(path, content):
    with writing_file(path) as stream:
        stream.write(content)


def test_what_a_killed_save_left_is_removed_and_a_live_one_is_not(tmp_path):
    path, command = tmp_path / "chat [1]", [sys.executable, "-c", _WRITE]
    with subprocess.Popen([*command, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        write(path, b"old")
        assert len(list(tmp_path.iterdir())) == 2
        child.kill()
    assert path.read_bytes() == b"old"
    write(path, b"new")
    assert list(tmp_path.iterdir()) == [path]


def test_a_private_file_stays_private(tmp_path):
    path = tmp_path / "chat"
    path.touch(0o600)
    write(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("chat")
    write(tmp_path / "link", b"new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "chat").read_bytes()) == (True, b"new")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_not_a_file_is_not_replaced(tmp_path, make):
    make(tmp_path / "thing")
    with pytest.raises(OSError, match="not a file"):
        write(tmp_path / "thing", b"new")
    assert [path.is_file() for path in tmp_path.iterdir()] == [False]
