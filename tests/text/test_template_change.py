"""A saved conversation whose model has got another chat template since."""

import shutil
from datetime import datetime
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from chatmodels import TEMPLATES, say
from edgeattn.text import saving, template
from editing import edit

BRACKETS = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}["


@pytest.fixture
def with_template(load, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")

    def run(source, **more):
        edit(copy / "tokenizer_config.json", chat_template=source, **more)
        edit(copy / "generation_config.json", sequence_bias=[[[token("a")], 1000.0]])  # it answers "aaa..."
        return load(copy)

    def token(text):
        return Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(text)

    return run


@pytest.fixture
def text(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda conversation: tokenizer.decode(conversation.tokens, skip_special_tokens=False)


def save(model, path, fed=()):
    conversation = model.conversation()
    say(conversation, "One " * 20, max_tokens=2)
    if fed:
        conversation.feed(fed)
    say(conversation, "Two", max_tokens=2)
    conversation.save(path)
    return conversation


@pytest.mark.parametrize("has_hash", [True, False], ids=["now", "format 1"])
def test_its_messages_are_rendered_again(with_template, text, tmp_path, monkeypatch, has_hash):
    with monkeypatch.context() as patch:
        if not has_hash:
            patch.setattr(saving.Saver, "_template", lambda *_: None)
        save(with_template(TEMPLATES["plain"]), tmp_path / "chat")
    conversation = with_template(BRACKETS).resume(tmp_path / "chat")
    say(conversation, "Three", max_tokens=1)
    assert text(conversation) == f"<s>[{'One ' * 20}][aa][Two][aa][Three][a"
    conversation.undo()
    conversation.undo()
    assert text(conversation) == f"<s>[{'One ' * 20}][aa"


def test_fed_tokens_stay_in_their_place(with_template, text, tmp_path):
    save(with_template(TEMPLATES["plain"]), tmp_path / "chat", fed=[0])
    assert text(with_template(BRACKETS).resume(tmp_path / "chat")) == f"<s>[{'One ' * 20}][aa<unk>][Two][aa"


@pytest.mark.parametrize("more", ["", "{{ strftime_now('') }}"], ids=["plain", "dated"])
def test_a_token_that_the_template_names_counts_as_part_of_it(with_template, text, tmp_path, more):
    save(with_template(BRACKETS + more), tmp_path / "chat")
    assert text(with_template(BRACKETS + more, bos_token="</s>").resume(tmp_path / "chat")).startswith(
        "</s>["
    )


def test_an_edit_that_renders_the_same_keeps_the_keys(with_template, tmp_path, caplog):
    save(with_template(BRACKETS), tmp_path / "chat")
    model = with_template("{% if tools %}Tools{% endif %}" + BRACKETS)
    answer = model.resume(tmp_path / "chat").send("Three", max_tokens=1)
    list(answer)
    assert answer.stats.prefilled_tokens < 20 and not caplog.records


def test_another_day_is_not_another_template(with_template, tmp_path, monkeypatch):
    model = with_template("{{ strftime_now('%d %b %Y') }}" + BRACKETS)
    tokens = save(model, tmp_path / "chat").tokens
    monkeypatch.setattr(template, "datetime", SimpleNamespace(now=lambda: datetime(2001, 2, 3)))
    assert model.resume(tmp_path / "chat").tokens == tokens
