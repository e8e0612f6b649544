import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import edgeattn
import gpus
import phone
from chatmodels import write_chat_model, write_text_files
from commands import assert_mistake, edgeattn_here, edgeattn_process
from counting import write_decoder
from editing import LARGE, edit, overwrite
from support import export
from test_release_1 import stored

ASKING = ["Why?", "--max-tokens", 8, "--json"]


def prepare(model, target, *flags):
    result = edgeattn_here("prepare", model, "-o", target, *flags)
    assert result.returncode == 0, result.stderr
    return target


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def logits(path, **options):
    with edgeattn.load(path, **options) as model:
        return model.conversation().feed([5, 6, 7])


@pytest.fixture(scope="module")
def pristine(folder, tmp_path_factory):
    return prepare(folder, tmp_path_factory.mktemp("prepared") / "my modèl")


@pytest.fixture
def copy(pristine, tmp_path):
    """As `adb push` leaves it: elsewhere, and with neither times nor permissions."""
    return shutil.copytree(pristine, tmp_path / "on the phône", copy_function=shutil.copyfile)


@pytest.mark.parametrize("backend", ["cpu", "vulkan", pytest.param("opencl", marks=pytest.mark.slow)])
def test_it_gives_the_original_s_answer_with_only_a_phone_s_packages(folder, copy, tmp_path, backend):
    if backend != "cpu":
        gpus.need(backend)
    flags = [*ASKING, "--backend", backend]
    variables = phone.environment(tmp_path / "site", but=["pyopencl"] * (backend == "opencl"))
    result = edgeattn_process("run", copy, *flags, env=variables)
    assert result.returncode == 0, result.stderr
    expected = json.loads(edgeattn_here("run", folder, *flags).stdout)
    assert json.loads(result.stdout)["tokens"] == expected["tokens"]
    if backend != "cpu":
        subprocess.run([sys.executable, "-c", phone.ON_DEVICE, copy, backend], env=variables, check=True)


def test_what_needs_onnxruntime_says_so(copy, tmp_path):
    variables = phone.environment(tmp_path / "site")
    result = edgeattn_process("run", copy, "a", "--backend", "reference", env=variables)
    assert_mistake(result, "needs onnxruntime", "install it")


SUMMED = "sums = CumSum (mask, one)  at = Slice (sums, pasts, end, second)"


@pytest.mark.parametrize(
    ("positions", "alibi", "reason"),
    [
        (SUMMED, False, None),
        (SUMMED, True, "a mask or a bias"),
        (SUMMED.replace("at =", "a =") + "  at = Min (a, three)", False, "positions"),
    ],
    ids=["counted", "alibi", "clamped"],
)
def test_preparing_says_whether_the_folder_will_need_onnxruntime(positions, alibi, reason, tmp_path):
    original = write_decoder(tmp_path / "original", positions, alibi)
    told = edgeattn_here("prepare", original, "-o", tmp_path / "out").stderr
    code = "import edgeattn, sys; edgeattn.load(sys.argv[1], backend='cpu').conversation().feed([5, 6])"
    command, variables = [sys.executable, "-c", code, tmp_path / "out"], phone.environment(tmp_path / "site")
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if reason is None:
        assert "onnxruntime" not in told and result.returncode == 0, result.stderr
    else:
        assert "will need onnxruntime" in told and reason in told and "needs onnxruntime" in result.stderr


def test_preparing_says_why_a_model_cannot_run_whole(tmp_path):
    told = edgeattn_here("prepare", export("optimum-gpt_neox"), "-o", tmp_path).stderr
    assert "will need onnxruntime" in told and "no backend can run the whole model: " in told


def test_a_folder_of_format_1_answers_with_onnxruntime_and_no_onnx(tmp_path):
    old, flags = stored("llama") / "prepared", [*ASKING, "--backend", "cpu"]
    variables = phone.environment(tmp_path / "site", but=["onnxruntime"])
    variables["EDGEATTN_CACHE"] = str(tmp_path / "cache")
    result = edgeattn_process("run", old, *flags, env=variables)
    assert result.returncode == 0, result.stderr
    assert (
        json.loads(result.stdout)["tokens"] == json.loads(edgeattn_here("run", old, *flags).stdout)["tokens"]
    )


def test_a_phone_is_told_to_prepare_an_onnx_model_on_a_desktop(tmp_path):
    result = edgeattn_process("run", export("optimum-llama"), "a", env=phone.environment(tmp_path / "site"))
    assert_mistake(result, "needs the onnx", "`edgeattn prepare` on a desktop")


def test_it_needs_neither_its_original_nor_a_place_to_write(tmp_path, monkeypatch):
    original = write_chat_model(tmp_path / "original")
    (original / "tokenizer.json").rename(tmp_path / "blob")
    (original / "tokenizer.json").symlink_to(tmp_path / "blob")  # as in the hub's cache
    monkeypatch.setenv("EDGEATTN_CACHE", str(tmp_path / "cache"))
    expected, moved = logits(original), prepare(original, tmp_path / "a").rename(tmp_path / "b")
    for gone in (original, tmp_path / "cache"):
        shutil.rmtree(gone)
    (tmp_path / "cache").touch()  # nothing can be written there, even by root
    before = files_of(moved)
    for path in (moved, *moved.rglob("*")):
        path.chmod(0o555)
    np.testing.assert_array_equal(logits(moved), expected)
    assert files_of(moved) == before
    assert not any(path.is_symlink() for path in moved.rglob("*"))
    assert not any(tmp_path.name.encode() in content for content in before.values())


@pytest.mark.parametrize("name", ["optimum-llama", "genai-llama-int4"], ids=["inside", "external"])
def test_an_onnx_model_s_weights_are_copied_as_they_are(name, tmp_path):
    original = write_text_files(shutil.copytree(export(name), tmp_path / "original"))
    prepared = prepare(original, tmp_path / "prepared")
    np.testing.assert_array_equal(logits(prepared), logits(original))
    weights = files_of(prepared / "weights")
    assert weights and weights.items() <= files_of(original).items()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow only Unicode in a name")
def test_its_name_need_not_be_utf_8(copy, pristine):
    np.testing.assert_array_equal(
        logits(copy.rename(copy.parent / os.fsdecode(b"caf\xe9"))), logits(pristine)
    )


def test_preparing_again_gives_the_same_bytes(folder, pristine, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CACHE", str(tmp_path / "cache"))
    assert files_of(prepare(folder, tmp_path / "a")) == files_of(pristine)
    assert files_of(prepare(pristine, tmp_path / "b")) == files_of(pristine)


@pytest.mark.parametrize("weights", ["int8", "float32"])
def test_a_conversation_moves_between_the_original_and_the_prepared_model(folder, copy, tmp_path, weights):
    with edgeattn.load(folder, weights=weights) as desktop, edgeattn.load(copy) as prepared:
        conversation = desktop.conversation(system="Be brief.")
        list(conversation.send("one", max_tokens=4))
        conversation.save(tmp_path / "chat")
        moved = prepared.resume(tmp_path / "chat")
        answer = moved.send("two", max_tokens=4)
        list(answer)
        assert moved.messages[:3] == conversation.messages
        assert (answer.stats.prefilled_tokens < len(conversation)) == (weights == "int8")
        moved.save(tmp_path / "chat")
        assert desktop.resume(tmp_path / "chat").messages == moved.messages


def test_any_file_that_is_missing_short_or_changed_is_named(copy):
    for name, content in files_of(copy).items():
        for damaged in (None, b"", content[:-1], content[:9] + bytes(4) + content[13:]):
            (copy / name).unlink() if damaged is None else (copy / name).write_bytes(damaged)
            assert_mistake(edgeattn_here("run", copy, "a"), str(copy / name))
        (copy / name).write_bytes(content)


def test_zeros_anywhere_in_large_weights_are_refused_though_the_folder_was_sound_before(tmp_path):
    prepared = prepare(
        write_chat_model(tmp_path / "original", **LARGE), tmp_path / "p", "--weights", "float32"
    )
    data = prepared / "weights" / "model.onnx.data"
    sound, expected = data.read_bytes(), logits(prepared)
    for place in np.random.default_rng(0).choice(np.flatnonzero(np.frombuffer(sound, np.uint8)), 6):
        overwrite(data, place, b"\0")
        assert_mistake(edgeattn_here("run", prepared, "a"), str(data), "has changed")
        overwrite(data, place, sound[place : place + 1])
    np.testing.assert_array_equal(logits(prepared), expected)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 3, "files": "of a later kind"}, "version 3, and this edgeattn reads up to 2: update"),
        *(({key: 0}, "is damaged") for key in ("format", "version", "model", "weights", "files")),
        ({"files": {}}, "is damaged"),
        ({"files": {"fused.onnx": {}, "manifest.json": None}}, "is damaged"),
    ],
)
def test_an_index_that_is_newer_or_damaged_is_refused(copy, changes, words):
    edit(copy / "edgeattn.json", **changes)
    assert_mistake(edgeattn_here("run", copy, "a"), words)


def test_a_field_that_another_program_added_to_the_index_is_ignored(copy, pristine):
    edit(copy / "edgeattn.json", note="for the tablet")
    np.testing.assert_array_equal(logits(copy), logits(pristine))


def test_weights_outside_the_folder_are_refused(copy, pristine):
    manifest, index = copy / "manifest.json", copy / "edgeattn.json"
    edit(manifest, weights_folder=str(pristine / "weights"))
    entry = {"bytes": manifest.stat().st_size, "hash": hashlib.sha256(manifest.read_bytes()).hexdigest()}
    edit(index, files=json.loads(index.read_text())["files"] | {manifest.name: entry})
    assert_mistake(edgeattn_here("run", copy, "a"), "outside its folder")


def test_other_commands_take_it_or_say_why_not(copy):
    assert "2 of 2 attentions fused" in edgeattn_here("inspect", copy / "fused.onnx").stdout
    assert edgeattn_here("run", copy / "config.json", *ASKING, "--weights", "INT8").returncode == 0
    assert_mistake(edgeattn_here("run", copy, "a", "--weights", "int4"), "--weights is int4", "with int8")
    assert_mistake(edgeattn_here("verify", copy), "name its original")


def test_the_output_may_be_the_working_folder_or_under_a_new_one(folder, pristine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert files_of(tmp_path / prepare(folder, ".")) == files_of(pristine)
    told = json.loads(edgeattn_here("prepare", folder, "-o", "~/a/b", "--json").stdout)
    assert told["nbytes"] == sum(map(len, files_of(tmp_path / "a" / "b").values()))


def test_nothing_is_overwritten(copy):
    before = files_of(copy)
    assert_mistake(edgeattn_here("prepare", "never/downloaded", "-o", copy), "is not empty")
    assert_mistake(edgeattn_here("prepare", copy, "-o", copy / "config.json"), "Not a directory")
    assert files_of(copy) == before


@pytest.mark.parametrize(
    ("error", "code"), [(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 1), (KeyboardInterrupt(), 130)]
)
def test_a_full_disk_or_ctrl_c_leaves_nothing(folder, pristine, tmp_path, monkeypatch, error, code):
    def fail(source, target):
        target.write_bytes(b"half")
        raise error

    monkeypatch.setattr(shutil, "copyfile", fail)
    assert edgeattn_here("prepare", folder, "-o", tmp_path / "out").returncode == code
    assert not list(tmp_path.iterdir())


_STALL = """
import pathlib, shutil, sys
from edgeattn_models.loading import find, preparing

model, target, step, calls = sys.argv[1:]
owner, left = (shutil if step == "copyfile" else pathlib.Path), [int(calls)]
real = getattr(owner, step)

def stalling(*arguments):
    left[0] -= 1
    if not left[0]:
        input("\\n")
    return real(*arguments)

setattr(owner, step, stalling)
preparing.write(find.find(model, None, progress=False), pathlib.Path(target), None)
"""


@pytest.mark.parametrize(("step", "calls"), [("copyfile", 2), ("rename", 4)])
def test_a_killed_run_can_be_run_again_and_a_live_one_is_left_alone(folder, pristine, tmp_path, step, calls):
    command = [sys.executable, "-c", _STALL, pristine, tmp_path, step, str(calls)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        before = files_of(tmp_path)
        assert_mistake(edgeattn_here("prepare", folder, "-o", tmp_path), "another process is writing")
        child.kill()
    (tmp_path / "unfinished-chapters").mkdir()
    assert_mistake(edgeattn_here("prepare", folder, "-o", tmp_path), "is not empty")
    assert before and files_of(tmp_path) == before
    (tmp_path / "unfinished-chapters").rmdir()
    assert files_of(prepare(folder, tmp_path)) == files_of(pristine)


def test_a_tokenizer_that_is_broken_or_absent_shows_on_the_desktop(tmp_path):
    original = write_chat_model(tmp_path / "original")
    (original / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    assert_mistake(edgeattn_here("prepare", original, "-o", tmp_path / "out"), "Git LFS pointer")
    (original / "tokenizer.json").unlink()
    assert "only token ids" in edgeattn_here("prepare", original, "-o", tmp_path / "out").stderr
