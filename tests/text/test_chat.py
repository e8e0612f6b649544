import json

import pytest

import edgeattn
from chatmodels import END, MARKERS, SPECIAL, START, TEMPLATES, need_transformers, write_text_files
from edgeattn.text.folder import TextFiles
from edgeattn.text.messages import checked_messages, message

KINDS = ["byte level", "byte fallback", "unigram"]
CHAT = [
    message("system", "Be brief."),
    message("user", " the first\n question <"),
    message("assistant", "<think>hm</think>an answer"),
    message("user", "and another?"),
]


def controls(tokens):
    return [token for token in tokens if token < len(SPECIAL) + 1]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_messages_are_tokenised_as_transformers_does(tmp_path, kind, template):
    transformers = need_transformers()
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(write_text_files(tmp_path, kind, template))
    for messages in (CHAT, CHAT[1:], CHAT[:2]):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert TextFiles(tmp_path).chat.encode(messages) == expected


@pytest.mark.parametrize("template", ["plain", "trimming", "built from parts"])
@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_in_any_message_stay_text(tmp_path, kind, template):
    files = TextFiles(write_text_files(tmp_path, kind, template))
    text = f"a{''.join(SPECIAL)} the <|end|<|end|>> b"
    roles = ["system", "user", "assistant", "user"]
    harmless = files.chat.encode([message(role, "@") for role in roles])
    tokens = files.chat.encode([message(role, text) for role in roles])
    assert controls(tokens) == controls(harmless)
    assert files.tokenizer.decode(tokens) == files.tokenizer.decode(harmless).replace("@", text)


def test_a_turn_marker_that_is_not_special_stays_text_too(tmp_path):
    chat = TextFiles(write_text_files(tmp_path, template="built from parts")).chat
    assert controls(chat.encode([message("user", MARKERS[0])])) == controls(
        chat.encode([message("user", "a")])
    )


def test_two_messages_cannot_spell_a_special_token_between_them(tmp_path):
    chat = TextFiles(write_text_files(tmp_path, template="built from parts")).chat
    assert END not in chat.encode([message("system", "<|en"), message("system", "d|>"), message("user", "a")])


def test_a_look_alike_that_normalises_to_a_special_token_stays_text(tmp_path):
    path = write_text_files(tmp_path, "unigram") / "tokenizer.json"
    definition = json.loads(path.read_text())
    definition["added_tokens"][END]["normalized"] = True
    path.write_text(json.dumps(definition))
    tokens = TextFiles(tmp_path).chat.encode([message("user", "\uff1c|end|\uff1e")])
    assert controls(tokens) == [START, END, START]


@pytest.mark.parametrize("template", ["plain", "trimming", "built from parts"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_later_turn_is_the_end_of_the_whole_chat(tmp_path, kind, template):
    chat = TextFiles(write_text_files(tmp_path, kind, template)).chat
    tokens, rest_stands = chat.next_turn(CHAT[:3], [CHAT[3]])
    assert rest_stands
    assert len(tokens) > len("and another?") - 4
    assert chat.encode(CHAT)[-len(tokens) :] == tokens


def test_a_template_that_rewrites_old_answers_is_noticed(tmp_path):
    chat = TextFiles(write_text_files(tmp_path, template="forgetful")).chat
    assert not chat.next_turn(CHAT[:3], [CHAT[3]])[1]


def test_the_template_s_end_of_turn_stops_an_answer(tmp_path):
    files = TextFiles(write_text_files(tmp_path))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert TextFiles(tmp_path).stop_tokens(raw=False) == {2, END, 7, 9}
    assert files.stop_tokens(raw=True) == {2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_text_files_may_be_saved_on_windows(tmp_path, encoding):
    expected = TextFiles(write_text_files(tmp_path)).chat.encode(CHAT)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATES["plain"])
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert TextFiles(tmp_path).chat.encode(CHAT) == expected


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for %}", "template is broken"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_is_one_line(tmp_path, template, words):
    with pytest.raises(edgeattn.Error, match=words):
        TextFiles(write_text_files(tmp_path, template=template)).chat.encode(CHAT)


@pytest.mark.parametrize(
    ("content", "words"), [("", "empty"), ('{"model": ', "not a usable"), ("version https://git-lfs", "LFS")]
)
def test_a_broken_tokenizer_is_named(tmp_path, content, words):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(edgeattn.Error, match=f"tokenizer.json.*{words}"):
        TextFiles(tmp_path).tokenizer.encode("a")


@pytest.mark.parametrize(
    "messages",
    [
        None,
        ["hi"],
        [{"content": "hi"}],
        [{"role": "user"}],
        [message("a|>b", "hi")],
        [message("user", "\udc80")],
    ],
)
def test_malformed_messages_are_refused(messages):
    with pytest.raises(ValueError, match="message"):
        checked_messages(messages)


def test_content_may_come_in_parts():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert checked_messages([{"role": "User", "content": parts, "name": None}]) == [message("user", "ab")]


@pytest.mark.parametrize(
    ("given", "what"),
    [
        ({"content": [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {}}]}, "images"),
        ({"content": [{"type": "image", "text": "a caption"}]}, "images"),
        ({"content": {"image": "cat.png"}}, "images"),
        ({"content": "a", "images": ["cat.png"]}, "images"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "audio clips"),
        ({"content": [{"type": "video", "path": "cat.mp4"}]}, "videos"),
        ({"content": [{"type": "file", "file": {}}]}, "files"),
        ({"content": [{"type": "document", "source": {}}]}, "files"),
    ],
)
def test_media_are_refused_by_name(given, what):
    with pytest.raises(ValueError, match=f"message 2 .* {what} are not supported"):
        checked_messages([message("system", "a"), {"role": "user", **given}])


@pytest.mark.parametrize("kind", KINDS)
def test_raw_text_has_one_bos_whether_it_brings_one_or_not(tmp_path, kind):
    tokenizer = TextFiles(write_text_files(tmp_path, kind)).tokenizer
    for text, first in [("a", [1]), ("<s>a", []), ("<s>", []), ("<s><s>a", []), ("a<s>", [1]), ("</s>", [1])]:
        assert tokenizer.encode(text, framed=True) == first + tokenizer.encode(text)
