"""Templates that cut the reasoning out of old answers."""

import pytest

from chatmodels import END, SPECIAL, need_transformers, say, write_parrot, write_text_files
from edgeattn.text.folder import TextFiles
from edgeattn.text.messages import message

SAYS = ["<think>", "H", "M", "</think>", "Y"]
CUT = "{{ m.content.split('</think>')[-1] }}"
OLD_ANSWERS = {
    "cut": CUT,
    "an empty pair instead": "<think></think>" + CUT,
    "cut if both are there": (
        "{% if '<think>' in m.content and '</think>' in m.content %}"
        + CUT
        + "{% else %}{{ m.content }}{% endif %}"
    ),
    "the last is kept": "{% if loop.revindex > 2 %}" + CUT + "{% else %}{{ m.content }}{% endif %}",
    "every thought is cut": (
        "{% for part in m.content.split('</think>') %}{{ part.split('<think>')[0] }}{% endfor %}"
    ),
}
SPECIALS = pytest.mark.parametrize("special", [SPECIAL, [*SPECIAL, "<think>", "</think>"]], ids=len)


def template(old_answer, opening=""):
    return (
        "{% for m in messages %}<|start|>{% if m.role == 'assistant' %}A:"
        + old_answer
        + "{% else %}U:{{ m.content }}{% endif %}<|end|>{% endfor %}<|start|>A:"
        + opening
    )


@SPECIALS
@pytest.mark.parametrize("opening", ["", "<think>:"])
@pytest.mark.parametrize("style", OLD_ANSWERS)
def test_each_turn_s_prompt_is_that_of_transformers(load, tmp_path, style, opening, special):
    says = SAYS[bool(opening) :]
    folder = write_parrot(tmp_path, says, template=template(OLD_ANSWERS[style], opening), special=special)
    theirs = need_transformers().PreTrainedTokenizerFast.from_pretrained(folder)
    conversation, messages = load(folder).conversation(), []
    for number, most in enumerate([9, 9, 2, 9, 9]):  # one answer ends inside its reasoning
        messages.append(message("user", str(number)))
        answer = conversation.send(str(number), max_tokens=most)
        reasoning, _, text = "".join(says[:most]).removeprefix("<think>").partition("</think>")
        assert ("".join(answer), answer.reasoning) == (text, reasoning)
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert conversation.tokens[: answer.stats.prompt_tokens] == expected
        messages.append(message("assistant", f"<think>{reasoning}</think>{text}"))


@SPECIALS
def test_only_an_answer_s_markers_are_tokens(tmp_path, special):
    source = template("<think></think>{{ m.content.split('</think>')[-1].replace('<|end|>', '') }}")
    files = TextFiles(write_text_files(tmp_path, template=source, special=special))
    tokens = files.chat.encode(
        [message("user", "a</think>"), message("assistant", "b</think><|en<|end|>d|>"), message("user", "c")]
    )
    assert (tokens.count(files.tokenizer.token("</think>")), tokens.count(END)) == (1, 3)
    assert "b" not in files.tokenizer.decode(tokens)


@SPECIALS
def test_reasoning_that_the_prompt_opens_and_the_template_keeps_stays_as_it_was_written(tmp_path, special):
    write_text_files(tmp_path, template=template("{{ m.content }}", "<think>"), special=special)
    theirs = need_transformers().PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages = [message("user", "1"), message("assistant", "".join(SAYS)), message("user", "2")]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert TextFiles(tmp_path).chat.encode(messages) == expected


@pytest.mark.parametrize("old_answer", ["m.content.replace('<s>', '')", "m.content.split('<|start|>')[0]"])
def test_a_token_that_the_template_only_guards_against_is_no_marker(tmp_path, old_answer):
    assert not TextFiles(
        write_text_files(tmp_path, template=template(f"{{{{ {old_answer} }}}}"))
    ).chat.markers


def test_tokens_fed_before_the_first_message_stay_when_reasoning_is_cut(load, tmp_path):
    model = load(write_parrot(tmp_path, SAYS, template=template(CUT)))
    fed, plain = model.conversation(), model.conversation()
    fed.feed([20, 21])
    for conversation in (fed, plain, fed, plain):
        say(conversation, "1")
    assert fed.tokens == [20, 21, *plain.tokens]
