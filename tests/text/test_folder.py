"""A model's text files are those that it was loaded with, in a forked child too."""

import gc
import json
import shutil
import threading
import tracemalloc

import pytest

from chatmodels import END, write_text_files
from edgeattn.text import tokenizer
from edgeattn.text.folder import TextFiles
from edgeattn.text.messages import message
from forking import in_child

CHAT = [message("user", "the <|end|> is text")]


def answer(model):
    return "".join(model.generate(CHAT, max_tokens=5))


@pytest.mark.parametrize("replaced", [False, True])
def test_files_that_change_afterwards_are_not_read(tmp_path, replaced):
    expected = TextFiles(write_text_files(tmp_path / "m")).chat.encode(CHAT)
    files = TextFiles(tmp_path / "m")
    shutil.rmtree(tmp_path / "m")
    if replaced:
        write_text_files(tmp_path / "m", "unigram", "trimming")
        (tmp_path / "m" / "chat_template.jinja").write_text("{{ messages }}")
    assert (files.chat.encode(CHAT), files.stop_tokens(raw=False)) == (expected, {2, END})


def test_a_broken_file_shows_only_when_it_is_needed(tmp_path):
    (write_text_files(tmp_path) / "tokenizer_config.json").write_text("{")
    files = TextFiles(tmp_path)
    assert files.tokenizer.encode("<s>") == [1]
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is not valid JSON"):
        files.chat.encode(CHAT)


def test_a_large_tokenizer_s_file_is_not_kept_whole(tmp_path):
    expected = TextFiles(write_text_files(tmp_path)).chat.encode(CHAT)
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=8000))
    others = set(threading.enumerate())
    tracemalloc.start()
    try:
        (files := TextFiles(tmp_path)).read_ahead()
        for thread in set(threading.enumerate()) - others:
            thread.join()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
    assert files.chat.encode(CHAT) == expected


def test_a_child_forked_while_the_tokenizer_is_built_inherits_it(tmp_path, monkeypatch):
    expected = TextFiles(write_text_files(tmp_path)).chat.encode(CHAT)
    begun, library_s_lock, build = threading.Event(), threading.Lock(), tokenizer._compile

    def slowly(*arguments):
        with library_s_lock:
            begun.set()
            threading.Event().wait(0.2)
            return build(*arguments)

    monkeypatch.setattr(tokenizer, "_compile", slowly)
    (files := TextFiles(tmp_path)).read_ahead()
    begun.wait()
    assert in_child(lambda: files.chat.encode(CHAT)) == expected


def test_a_child_forked_while_another_thread_has_its_turn_can_use_the_model(load):
    inside, forked = threading.Event(), threading.Event()

    def work():
        with model._scheduler.lock:
            inside.set()
            forked.wait()

    model = load()
    expected, thread = answer(model), threading.Thread(target=work)
    thread.start()
    try:
        inside.wait()
        assert in_child(lambda: answer(model)) == expected
    finally:
        forked.set()
        thread.join()
