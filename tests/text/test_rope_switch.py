"""Past 32 tokens, the sample Phi-3 turns all of a sequence's tokens by other angles.

The right logits are always those of plain onnxruntime on the whole sequence at once.
"""

import functools
import shutil

import numpy as np
import onnxruntime
import pytest

import edgeattn
from chatmodels import write_text_files
from edgeattn.decode.decoder import Decoder
from edgeattn.text.folder import TextFiles
from support import export

TOKENS = np.random.default_rng(0).integers(3, 256, 600).tolist()


@pytest.fixture(scope="module", params=["genai-phi3-longrope-fp32", "optimum-phi3-longrope"])
def phi(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi") / "model"
    shutil.copytree(export(request.param), folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return write_text_files(folder, "unigram")


@pytest.fixture(scope="module")
def whole(phi):
    session = onnxruntime.InferenceSession(phi / "model.onnx")
    names = [each.name for each in session.get_inputs()]

    def run(tokens):
        ids = np.array([tokens], np.int64)
        known = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": np.arange(ids.size)[None]}
        past = np.zeros((1, 2, 0, 16), np.float32)
        return session.run(["logits"], {name: known.get(name, past) for name in names})[0][0]

    return run


@pytest.fixture
def load(load, phi):
    return functools.partial(load, phi, weights=None, backend="cpu")


@pytest.fixture
def feed(whole):
    def run(conversation, tokens, all_logits=False):
        logits = conversation.feed(tokens, all_logits=all_logits)
        expected = whole(conversation.tokens)
        np.testing.assert_allclose(
            logits, expected[-len(tokens) :] if all_logits else expected[-1], atol=1e-3
        )

    return run


@pytest.mark.parametrize("prefill_size", [7, 256])
def test_any_walk_of_feeds_undos_saves_and_shared_prefixes(load, feed, tmp_path, prefill_size):
    model, rng = load(prefill_size=prefill_size), np.random.default_rng(0)
    conversations = [model.conversation() for _ in range(3)]
    for _ in range(150):
        conversation = conversations[index := rng.integers(3)]
        length, action = len(conversation), rng.random()
        if length > 40 or (length and action < 0.3):
            conversation.undo()
        elif action > 0.9:
            conversation.save(tmp_path / "chat")
            conversations[index] = model.resume(tmp_path / "chat")
        else:
            feed(conversation, TOKENS[length:][: rng.choice([1, 1, 2, 15, 30])], rng.random() < 0.3)


def test_an_answer_crosses_the_switch_token_by_token(load, whole, phi):
    prompt = TextFiles(phi).tokenizer.encode("x" * 26, framed=True)
    answer = load().generate("x" * 26, raw=True, max_tokens=12)
    list(answer)
    assert answer.tokens == [whole(prompt + answer.tokens[:count])[-1].argmax() for count in range(12)]


def test_a_long_cache_serves_a_long_sequence_with_the_same_start(load):
    model = load()
    list(model.generate("x" * 60, raw=True, max_tokens=1))
    answer = model.generate("x" * 25 + "y" * 20, raw=True, max_tokens=1)
    list(answer)
    assert answer.stats.prefilled_tokens == 20


def test_a_batch_has_sequences_on_both_sides(load, whole, phi):
    prompts = ["z" * 240, "y" * 60, "y" * 20, "y" * 28, "y" * 45]  # the second is cut short of the switch
    tokenizer, expected = TextFiles(phi).tokenizer, []
    for prompt in prompts:
        tokens = start = tokenizer.encode(prompt, framed=True)
        while len(tokens) < len(start) + 8 and (token := whole(tokens)[-1].argmax().item()) != 2:
            tokens = [*tokens, token]
        expected.append(tokenizer.decode(tokens).removeprefix(prompt))
    assert load().generate_batch(prompts, raw=True, max_tokens=8) == expected


def test_a_cache_that_was_left_half_filled_is_saved_rightly(load, feed, tmp_path, monkeypatch):
    model = load()
    conversation, forward = model.conversation(), Decoder.forward
    feed(conversation, TOKENS[:25])
    feed(conversation, TOKENS[25:40])
    conversation.close()

    def up_to_20(decoder, batch, **options):
        if len(batch[0][0]) + len(batch[0][1]) > 20:
            raise KeyboardInterrupt if len(batch[0][0]) else edgeattn.OutOfMemory("no room")
        return forward(decoder, batch, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "forward", up_to_20)
        with pytest.raises(KeyboardInterrupt):
            conversation.feed(TOKENS[40:41])
    conversation.save(tmp_path / "chat")
    resumed = load().resume(tmp_path / "chat")
    resumed.undo()
    feed(resumed, TOKENS[25:27])
    feed(conversation, TOKENS[40:42])


def test_smaller_slices_for_want_of_memory_keep_their_side(load, feed, monkeypatch):
    forward = Decoder.forward

    def narrow(decoder, batch, **options):
        if len(batch[0][1]) > 10:
            raise edgeattn.OutOfMemory("no room")
        return forward(decoder, batch, **options)

    monkeypatch.setattr(Decoder, "forward", narrow)
    conversation = load().conversation()
    feed(conversation, TOKENS[:30])
    feed(conversation, TOKENS[30:50], all_logits=True)


def test_a_slide_that_ends_below_the_switch_goes_back_to_the_short_angles(load, whole, phi, tmp_path):
    shutil.copytree(phi, tmp_path / "model")
    (tmp_path / "model" / "genai_config.json").write_text('{"model": {"context_length": 40}}')
    conversation = load.func(tmp_path / "model", **load.keywords, on_full="slide").conversation()
    conversation.feed(TOKENS[:40])
    for end in range(41, 60):  # a head of 10, and slides of 15
        seen = TOKENS[:10] + TOKENS[25 if end <= 55 else 40 : end]
        np.testing.assert_allclose(conversation.feed(TOKENS[end - 1 : end]), whole(seen)[-1], atol=1e-3)
