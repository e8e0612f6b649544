"""Logprobs, penalties and biases, and prompts that end with the assistant's words."""

from collections import Counter

import numpy as np
import pytest

import edgeattn
from chatmodels import TEMPLATES, need_transformers, say, write_text_files
from edgeattn.text.folder import TextFiles
from edgeattn.text.messages import message

MESSAGES = [message(*each) for each in zip(["system", *["user", "assistant"] * 2], "SabcD", strict=True)]


def answered(model, plain, **options):
    """The answer, and the plain logits before each of its tokens."""
    conversation = model.conversation()
    answer = conversation.send("?", max_tokens=30, **options)
    list(answer)
    prompt = conversation.tokens[: answer.stats.prompt_tokens]
    return answer, plain(prompt + answer.tokens)[len(prompt) - 1 : -1].astype(np.float64)


def test_logprobs_are_the_model_s_own(load, plain):
    answer, logits = answered(load(), plain, logprobs=3, temperature=2, seed=1, frequency_penalty=1)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert [each.token for each in answer.logprobs] == answer.tokens
    for each, row in zip(answer.logprobs, expected, strict=True):
        assert [top.token for top in each.top] == np.argsort(-row)[:3].tolist()
        np.testing.assert_allclose(
            [x.logprob for x in (each, *each.top)], row[[x.token for x in (each, *each.top)]], atol=1e-3
        )


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_the_bytes_of_tokens_join_to_their_text(tmp_path, kind):
    tokenizer = TextFiles(write_text_files(tmp_path, kind)).tokenizer
    tokens = tokenizer.encode("a the é😀\n")
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode().lstrip() == "a the é😀\n"
    assert tokenizer.token_bytes(10_000) == b""


def test_penalties_and_biases_follow_openai_s_formula(load, plain):
    bias = {40: 3.0, 41: 2.5, 42: -100}
    answer, logits = answered(load(), plain, presence_penalty=0.3, frequency_penalty=0.2, logit_bias=bias)
    for step, (token, row) in enumerate(zip(answer.tokens, logits, strict=True)):
        row[list(bias)] += list(bias.values())
        for used, count in Counter(answer.tokens[:step]).items():
            row[used] -= 0.3 + 0.2 * count
        assert row.argmax() == token
    assert 1 < answer.tokens.count(40) < 30


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"logprobs": 21}, "logprobs"),
        ({"presence_penalty": 3}, "between -2 and 2"),
        ({"logit_bias": {10**6: 1}}, "logit_bias has token 1000000"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"logit_bias": [1]}, "maps token ids"),
    ],
)
def test_a_wrong_option_is_named(load, options, words):
    with pytest.raises(edgeattn.BadInput, match=words):
        load().generate("?", **options)


@pytest.mark.parametrize("text", ["It is", "It is "])
@pytest.mark.parametrize("template", ["plain", "trimming", "built from parts"])
def test_a_last_message_of_the_assistant_is_continued_as_in_transformers(tmp_path, template, text):
    write_text_files(tmp_path, template=TEMPLATES[template])
    theirs = need_transformers().PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages = [message("user", "Time?"), message("assistant", text)]
    expected = theirs.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    if (
        template == "trimming"
    ):  # it writes a space of its own after the message, which transformers takes for ours
        text = theirs.decode(expected)
        expected = theirs.encode(text.rstrip(), add_special_tokens=False)
    assert TextFiles(tmp_path).chat.encode(messages) == expected


def test_a_conversation_starts_from_messages(load):
    model = load()
    conversation = model.conversation(messages=MESSAGES)
    assert (conversation.messages, conversation.system) == (MESSAGES, "S")
    assert say(conversation, "e") == "".join(model.generate([*MESSAGES, message("user", "e")], max_tokens=12))
    conversation.undo()
    conversation.undo()
    assert conversation.messages == MESSAGES[:3]


@pytest.mark.parametrize("messages", [MESSAGES[:4], MESSAGES[2:4], [MESSAGES[1], MESSAGES[3]]], ids=range(3))
def test_retry_answers_the_message_with_which_a_conversation_starts(load, messages):
    model = load()
    conversation = model.conversation(messages=messages)
    text = "".join(conversation.retry(max_tokens=12))
    assert text == "".join(model.generate(messages, max_tokens=12))
    assert conversation.messages == [*messages, message("assistant", text)]
