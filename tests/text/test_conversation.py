import linecache
import sys
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest

from chatmodels import say, write_chat_model
from edgeattn.text.folder import TextFiles

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()


def assert_cache_matches_tokens(conversation, plain, *folder):
    logits = conversation.feed([9])
    np.testing.assert_allclose(logits, plain(conversation.tokens, *folder)[-1], atol=1e-3)
    conversation.undo()


def test_feed_gives_the_logits_of_plain_onnxruntime(load, plain):
    conversation, expected = load(prefill_size=50).conversation(), plain(TOKENS)
    np.testing.assert_allclose(conversation.feed(TOKENS[:130]), expected[129], atol=1e-3)
    logits = conversation.feed(np.array(TOKENS[130:299]), all_logits=True)
    np.testing.assert_allclose(logits, expected[130:299], atol=1e-3)
    last = conversation.feed(TOKENS[299:], all_logits=True)
    assert (last.dtype, last.shape, conversation.tokens) == (np.float32, expected[:1].shape, TOKENS)


@pytest.mark.parametrize("tokens", [[], [-1], [10**6], [1.5], [[1]], "text", [1] * 513])
def test_wrong_token_ids_change_nothing(load, tokens):
    conversation = load().conversation()
    with pytest.raises(ValueError, match="token"):
        conversation.feed(tokens)
    assert conversation.tokens == []


def test_a_turn_prefills_only_its_new_tokens(load, folder, plain):
    conversation, tokenizer = load().conversation(system="Be brief."), TextFiles(folder).tokenizer
    first = conversation.send("One", max_tokens=30)
    list(first)
    assert tokenizer.encode(first.text) != first.tokens
    before = conversation.tokens
    second = conversation.send("Two", max_tokens=5)
    list(second)
    new = tokenizer.encode("<|end|>\n<|start|>user\nTwo<|end|>\n<|start|>assistant\n")
    assert conversation.tokens[: len(before) + len(new)] == before + new
    assert second.stats.prefilled_tokens <= len(new) + 4  # and the bytes of a last character
    assert [each["content"] for each in conversation.messages] == [
        "Be brief.",
        "One",
        first.text,
        "Two",
        second.text,
    ]
    assert_cache_matches_tokens(conversation, plain)


def test_a_template_that_rewrites_old_turns_is_followed_and_can_be_undone(load, tmp_path):
    conversation = load(write_chat_model(tmp_path, template="forgetful")).conversation()
    say(conversation, "One")
    before = conversation.tokens
    say(conversation, "Two")
    expected = TextFiles(tmp_path).chat.encode(conversation.messages[:-1])
    assert conversation.tokens[: len(expected)] == expected
    conversation.undo()
    assert conversation.tokens == before


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text"])
def test_undo_goes_back_turn_by_turn_even_behind_a_window(load, plain, tmp_path, family):
    conversation = load(write_chat_model(tmp_path, family)).conversation()
    first = say(conversation, "One")
    before = conversation.tokens
    conversation.feed(TOKENS)
    conversation.undo()
    assert conversation.tokens == before
    assert_cache_matches_tokens(conversation, plain, tmp_path)
    conversation.undo()
    with pytest.raises(ValueError, match="nothing to undo"):
        conversation.undo()
    assert say(conversation, "One") == first


def test_an_answer_that_is_abandoned_stays_as_far_as_it_was_read(load, folder, plain):
    conversation = load().conversation()
    answer = conversation.send("One")
    assert conversation.messages == []
    read = next(answer) + next(answer)
    assert conversation.messages[-1]["content"] == read
    say(conversation, "Two")
    with pytest.raises(ValueError, match="moved on"):
        next(answer)
    assert len(conversation.messages) == 4
    assert f"assistant\n{read}\nuser\nTwo" in TextFiles(folder).tokenizer.decode(conversation.tokens)
    assert_cache_matches_tokens(conversation, plain)


def test_a_stop_string_leaves_no_trace_in_the_tokens(load, folder):
    conversation, tokenizer = load().conversation(), TextFiles(folder).tokenizer
    whole = say(conversation, "One", max_tokens=40)
    for start in range(len(whole) - 2):
        conversation.undo()
        shown = say(conversation, "One", max_tokens=40, stop=whole[start : start + 2])
        assert tokenizer.decode(conversation.tokens) == f"user\nOne\nassistant\n{shown}"


@pytest.mark.parametrize("fault", [KeyboardInterrupt, pytest.param(RuntimeError, marks=pytest.mark.slow)])
def test_a_fault_at_any_line_leaves_the_conversation_whole(load, folder, fault):
    conversation, tokenizer = load().conversation(), TextFiles(folder).tokenizer
    say(conversation, "One")
    before, expected = conversation.tokens, say(conversation, "Two", max_tokens=3)
    conversation.undo()

    def traced(act):
        """Send, and call `act` with each line that is reached in text or decode, and its count of visits."""
        visits = Counter()

        def trace(frame, event, _):
            if not frame.f_globals.get("__name__", "").startswith(("edgeattn.text", "edgeattn.decode")):
                return None
            place = frame.f_code.co_filename, frame.f_lineno
            # No signal arrives while a `with` lets go of its lock.
            if event == "line" and not linecache.getline(*place).lstrip().startswith("with "):
                visits[place] += 1
                act(place, visits[place])
            return trace

        sys.settrace(trace)
        try:
            say(conversation, "Two", max_tokens=3)
        finally:
            sys.settrace(None)
        return visits

    visits = traced(lambda *_: None)
    conversation.undo()
    assert len(visits) > 150
    for target in {(place, visit) for place, count in visits.items() for visit in (1, count)}:

        def fail(*reached, target=target):
            if reached == target:
                raise fault

        with suppress(fault, ValueError):
            traced(fail)
            conversation.undo()
        if conversation.tokens != before:
            shown = conversation.messages[-1]["content"]
            assert expected.startswith(shown)
            assert fault is KeyboardInterrupt or target[0][0].endswith("stream.py")  # the reader's side
            assert tokenizer.decode(conversation.tokens).endswith(f"Two\nassistant\n{shown}")
            conversation.undo()
        assert (conversation.tokens, len(conversation.messages)) == (before, 2)
        assert say(conversation, "Two", max_tokens=3) == expected
        conversation.undo()


def test_a_bos_that_was_fed_is_not_doubled_by_the_template(load, tmp_path):
    model = load(write_chat_model(tmp_path, template="trimming"))
    fed, plain = model.conversation(), model.conversation()
    fed.feed([1])
    assert (say(fed, "One"), fed.tokens) == (say(plain, "One"), plain.tokens)


def test_an_image_is_refused_by_name(load):
    with pytest.raises(ValueError, match="images are not supported"):
        load().conversation().send([{"type": "image"}])


def test_a_closed_conversation_frees_its_cache_and_can_go_on(load, plain):
    model = load()
    conversation = model.conversation()
    conversation.feed(TOKENS)
    conversation.close()
    model.trim()
    assert model.cache_nbytes == 0
    assert_cache_matches_tokens(conversation, plain)
    model.close()
    with pytest.raises(ValueError, match="closed"):
        conversation.feed([1])
