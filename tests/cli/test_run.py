import json
import os
import re
import signal
import subprocess
import sys
from functools import partial

import pytest

import edgeattn
from commands import assert_mistake, edgeattn_here, edgeattn_process

PROMPT = "Déjà vu?\nSay why."


def answer_of(*arguments, **options):
    result = edgeattn_here("run", *arguments, "--max-tokens", 12, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_answer_is_the_library_s_and_the_figures_go_to_stderr(folder):
    options = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say why."}]
    with edgeattn.load(folder, kv="float16", backend="example") as model:
        expected = "".join(model.generate(messages, max_tokens=12, **options))
    flags += ["--system", "Be brief.", "--KV", "Float16", "--backend", "EXAMPLE"]
    assert answer_of(folder, "Say", "why.", *flags)["text"] == expected
    last = edgeattn_here("run", folder, "Why?", "--max-tokens", 3, *flags).stderr.splitlines()[-1]
    assert re.fullmatch(
        r"backend example \| prompt .* tokens/s \| answer 3 .* tokens/s \| cache \S+ KiB", last
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_prompt_is_the_same_from_a_file_or_stdin_however_saved(
    folder, tmp_path, monkeypatch, encoding, newline
):
    def seen(*arguments, **options):
        answer = answer_of(folder, *arguments, **options)
        return answer["prompt_tokens"], answer["tokens"]

    data = f"{PROMPT}\n".replace("\n", newline).encode(encoding)
    (tmp_path / "my prompt.txt").write_bytes(data)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert seen("--file", "~/my prompt.txt") == seen(stdin=data) == seen(PROMPT)


def test_a_file_follows_the_argument(folder):
    assert (
        answer_of(folder, "Sum up:", "-f", "-", stdin=b"text")["tokens"]
        == (answer_of(folder, "Sum up:\n\ntext")["tokens"])
    )


def test_a_prompt_that_slides_is_counted_in_the_warning_and_in_json(folder):
    result = edgeattn_here("run", folder, "x" * 2400, "--on-full", "slide", "--max-tokens", 1, "--json")
    answer = json.loads(result.stdout)
    assert answer["dropped_tokens"] == answer["prompt_tokens"] - answer["prefilled_tokens"] > 1800
    assert f"dropped {answer['dropped_tokens']} of {answer['prompt_tokens']} tokens" in result.stderr


def test_raw_leaves_the_template_out(folder):
    assert answer_of(folder, "ab<|end|>", "--raw")["prompt_tokens"] == 4


def test_control_characters_are_spelled_out(folder):
    arguments = ["run", folder, "a", "--repetition-penalty", 9, "--max-tokens", 300]
    controls = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
    assert controls.search(json.loads(edgeattn_here(*arguments, "--json").stdout)["text"])
    assert not controls.search(edgeattn_here(*arguments).stdout)


def test_an_ascii_terminal_gets_escapes(folder):
    result = edgeattn_process(
        "run", folder, "a", "--max-tokens", 30, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (result.returncode, "\\ufffd" in result.stdout) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        ([""], b"", "prompt is empty"),
        ([], b"\xef\xbb\xbf\r\n", "prompt is empty"),
        ([], "a\ncafé".encode("cp1252"), "line 2"),
        ([], b"\x89\x00\x01\x00\xff", "UTF-8"),
        ([], b"a" * (2**24 + 1), "16 MiB"),
        (["x" * 600], b"", "context of 512"),
        (["--file", "absent.txt"], b"", "absent.txt"),
        (["--file", "."], b"", "directory"),
        (["a", "--backend", "nowhere"], b"", "no backend 'nowhere'"),
        (["a", "--stop-token", "269"], b"", "0 to 268"),
        (["a", "--top-p", "90"], b"", "--top-p is 90"),
        (["a", "--max-tokens", "0"], b"", "--max-tokens is 0"),
        (["a", "--repetition-penalty", "0"], b"", "--repetition-penalty is 0"),
        (["a", "--prefill-size", "0"], b"", "--prefill-size is 0"),
        (["a", "--stop", ""], b"", "--stop takes"),
        (["a", "--budget", "budget"], b"", "--budget 'budget' is not a size"),
        (["x" * 600], b"", "set --on-full to slide"),
        (["x" * 400, "--budget", "40k"], b"", "passes the budget of 40.0 KiB"),
        (["a", "--max-tokens", "many"], b"", "--max-tokens"),
        (["a", "--raw", "--system", "b"], b"", "--raw"),
        (["a", "--budget", "1k"], b"", "below one chunk"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_mistake_is_one_line(folder, arguments, stdin, words):
    assert_mistake(edgeattn_here("run", folder, *arguments, stdin=stdin), words)


@pytest.mark.parametrize("content", [None, b"", b"not a model", b"GGUF\3\0\0\0"])
def test_a_file_that_is_no_model_is_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    assert_mistake(edgeattn_here("run", tmp_path / "model.onnx", "a"), "model.onnx")


@pytest.mark.parametrize(("ending", "code"), [("pipe", 141), ("interrupt", 130)])
def test_a_closed_pipe_or_ctrl_c_ends_it_quietly(folder, ending, code):
    endless = ["--on-full", "slide", "--max-tokens", "1000000", "--top-k", "1", "--raw"]
    command = [sys.executable, "-m", "edgeattn", "run", folder, "a", *endless]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=heed) as child:
        child.stdout.read(1)
        child.stdout.close() if ending == "pipe" else child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.stderr.read()
    assert child.returncode == code
