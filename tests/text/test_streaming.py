"""Streamed text is what the tokenizer gives for the prompt and the answer together."""

import json
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from chatmodels import SPECIAL, tokenizer_definition
from edgeattn.text.tokenizer import Detokenizer, Tokenizer

TEXTS = st.lists(st.sampled_from([*"th aé日😀\n\t\ufffd", " the", "<|end|>" * 5, "<think>", "日本語" * 3]))
WORDS = ["a", "b</w>", "##c", ".", "n't", "|", "<pad>", "▁", "▁d"]
DECODERS = [
    None,
    {"type": "WordPiece", "prefix": "##", "cleanup": True},
    {"type": "BPEDecoder", "suffix": "</w>"},
    {"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": True},
    {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
]


def build(definition):
    return Tokenizer(Path("tokenizer.json"), json.dumps(definition).encode())


def assert_streams_as_decoded(tokenizer, prompt, answer):
    detokenizer = Detokenizer(tokenizer, prompt)
    streamed = "".join(map(detokenizer.add, answer)) + detokenizer.rest()
    assert tokenizer.decode(prompt) + streamed == tokenizer.decode(prompt + answer)


@pytest.mark.parametrize("kind", ["byte level", "byte fallback", "unigram"])
def test_any_text_after_any_prompt(kind):
    tokenizer = build(tokenizer_definition(kind))

    @settings(max_examples=150)
    @given(TEXTS, TEXTS)
    @example(["a😀\t"], ["\t😀a"])
    @example(["\ufffd" * 9], ["😀"])
    def check(prompt, answer):
        lead = tokenizer.encode("<s>")
        answer = tokenizer.encode("".join(["<s>", *answer]))[len(lead) :]
        assert_streams_as_decoded(tokenizer, tokenizer.encode("".join(prompt), framed=True), answer)

    check()


@pytest.mark.parametrize("decoder", DECODERS, ids=lambda each: str(each and each["type"]))
def test_any_tokens_through_the_other_decoders(decoder):
    vocab = {piece: number for number, piece in enumerate(SPECIAL + WORDS)}
    added = tokenizer_definition("unigram")["added_tokens"][: len(SPECIAL)]
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"}
    tokenizer = build({"version": "1.0", "added_tokens": added, "model": model, "decoder": decoder})
    tokens = st.lists(st.integers(0, len(vocab) + 1))  # a model may have more than its tokenizer
    given(tokens, tokens)(lambda prompt, answer: assert_streams_as_decoded(tokenizer, prompt, answer))()


def test_byte_level_tokens_need_not_be_text():
    tokenizer = build(tokenizer_definition("byte level"))
    check = given(st.lists(st.integers(0, 270)))
    check(lambda answer: assert_streams_as_decoded(tokenizer, tokenizer.encode("é"), answer))()


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_a_character_is_shown_as_soon_as_it_is_whole(kind):
    tokenizer = build(tokenizer_definition(kind))
    prompt = tokenizer.encode("é")
    answer = tokenizer.encode("é日\t😀")[len(prompt) :]
    assert list(map(Detokenizer(tokenizer, prompt).add, answer)) == ["", "", "日", "\t", "", "", "", "😀"]


def test_a_stray_byte_does_not_take_back_the_character_before_it():
    tokenizer = build(tokenizer_definition("byte fallback"))
    answer = [*tokenizer.encode("a日"), tokenizer.token("<0xFF>"), tokenizer.token("▁the")]
    assert "".join(map(Detokenizer(tokenizer).add, answer)) == "a日\ufffd the"
