import os
import select
import subprocess
import sys

import pytest

import edgeattn
from chatmodels import write_chat_model
from commands import assert_mistake, edgeattn_here
from edgeattn.cli._output import printable
from support import missing

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"


def piped(folder, *lines, flags=(), encoding="utf-8"):
    stdin = "\r\n".join(lines).encode(encoding)
    result = edgeattn_here("chat", folder, "--max-tokens", 9, *flags, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result


def saved(folder, path):
    with edgeattn.load(folder) as model:
        return [each["content"] for each in model.resume(path).messages]


class Terminal:
    """`edgeattn chat` in a pty that is its controlling terminal, so that Ctrl-C is a real signal."""

    def __init__(self, *arguments):
        self.screen, child_side = os.openpty()
        start = (
            "import fcntl, termios, signal; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
            "signal.signal(signal.SIGINT, signal.default_int_handler); from edgeattn.cli import main; main()"
        )
        self.child = subprocess.Popen(
            [sys.executable, "-c", start, "chat", *map(str, arguments)],
            stdin=child_side,
            stdout=child_side,
            stderr=child_side,
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
        )
        os.close(child_side)

    def type(self, keys, until="\x1b[?2004h> "):
        """Returns what appears before `until`, by default the next prompt."""
        os.write(self.screen, keys.encode())
        # CPython's readline loop misses a signal that comes while it is still echoing a key.
        if keys == CTRL_C and not select.select([self.screen], [], [], 5)[0]:
            os.write(self.screen, keys.encode())
        shown = b""
        while until.encode() not in shown:
            assert select.select([self.screen], [], [], 60)[0], shown
            shown += os.read(self.screen, 4096)
        return shown.decode(errors="replace")


@pytest.fixture
def terminal(folder):
    readline = pytest.importorskip("readline")
    if "libedit" in readline.__doc__:
        missing("this Python edits lines with libedit, not GNU readline")
    started = []

    def start(*flags):
        started.append(Terminal(folder, *flags))
        started[-1].type("")
        return started[-1]

    yield start
    for each in started:
        each.child.kill()
        each.child.wait()
        os.close(each.screen)


def test_lines_can_be_edited_recalled_and_pasted(terminal, folder, tmp_path):
    chat = terminal("--max-tokens", 3, "--system", "Be brief.")
    chat.type(f"hllo{LEFT * 3}e\r")
    chat.type(f"{UP} agáin\r")
    chat.type("\x1b[200~two\nlines\x1b[201~\r")
    chat.type("never sent", until="sent")
    chat.type(CTRL_C)
    assert "Saved 7 messages" in chat.type(f"/save {tmp_path}/a chat\r")
    chat.type(CTRL_D, until="\n")
    assert chat.child.wait(60) == 0
    system, *turns = saved(folder, tmp_path / "a chat")
    assert [system, *turns[::2]] == ["Be brief.", "hello", "hello agáin", "two\nlines"]


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(terminal, folder, tmp_path):
    chat = terminal("--max-tokens", 10**6, "--on-full", "slide")
    for text in ("one", "two"):
        chat.type(f"{text}\r", until="\ufffd")
        assert "Traceback" not in chat.type(CTRL_C)
    chat.type(f"/save {tmp_path}/chat\r")
    one, first, two, second = saved(folder, tmp_path / "chat")
    assert (one, two, "\ufffd" in first, "\ufffd" in second) == ("one", "two", True, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_lines_get_the_library_s_answers(folder, encoding):
    with edgeattn.load(folder) as model:
        conversation = model.conversation()
        expected = ["".join(conversation.send(text, max_tokens=9)) for text in ("é\nb", "/undo", "/usr/bin?")]
    shown = piped(folder, "é\\", "b", "", "//undo", "/usr/bin?", "/EXIT", "unread", encoding=encoding).stdout
    assert shown.splitlines() == printable("\n".join(expected)).splitlines()


def test_undo_reset_and_load_go_back(folder, tmp_path):
    first, second = piped(folder, "one").stdout, piped(folder, "one", "two").stdout
    second = second.removeprefix(first)
    assert piped(folder, "one", "two", "/undo", "two").stdout == first + second + second
    assert piped(folder, "one", "/reset", "one").stdout == first + first
    piped(folder, "one", f'/save "{tmp_path}/my chat"')
    resumed = piped(folder, f"/load {tmp_path}/my chat", "two", "/stats")
    assert resumed.stdout == second == piped(folder, rf"/load {tmp_path}/my\ chat", "two").stdout
    assert "4 messages" in resumed.stderr
    assert int(resumed.stderr.partition("| prompt ")[2].split()[0]) < 28


def test_another_model_s_chat_loads_with_the_flag_that_its_refusal_names(folder, tmp_path):
    piped(folder, "one", f"/save {tmp_path}/chat")
    other, lines = write_chat_model(tmp_path / "other", seed=1), (f"/load {tmp_path}/chat", "two", "/stats")
    assert "set --any-model" in piped(other, *lines).stderr
    assert "4 messages" in piped(other, *lines, flags=["--any-model"]).stderr


def test_retry_replaces_the_answer_with_another(folder, tmp_path):
    piped(folder, "one", f"/save {tmp_path}/a", "/retry", f"/save {tmp_path}/b", flags=["--seed", 1])
    (asked, first), (again, second) = saved(folder, tmp_path / "a"), saved(folder, tmp_path / "b")
    assert (asked, again, first != second) == ("one", "one", True)


def test_a_mistake_is_one_line_and_the_chat_goes_on(folder, tmp_path):
    mistakes = [
        "/undo 2",
        "/nonsense",
        "/save",
        "/save .",
        "/save ~nobody-by-this-name/chat",
        f"/save {tmp_path}/no/folder",
        f"/load {__file__}",
        "x" * 600,
    ]
    result = piped(folder, "one", *mistakes, "two")
    assert result.stdout == piped(folder, "one", "two").stdout
    assert [line.startswith("edgeattn: ") for line in result.stderr.splitlines()] == [True] * len(mistakes)


def test_a_model_that_cannot_chat_says_so_at_once(tmp_path):
    result = edgeattn_here("chat", write_chat_model(tmp_path, template=None))
    assert_mistake(result, "no chat template")
