"""Models whose caches cannot be truncated go back to snapshots, and compute the same bits from there."""

import functools

import numpy as np
import pytest

import edgeattn
from chatmodels import write_chat_model
from edgeattn.decode import snapshots
from edgeattn.errors import DeviceLost
from edgeattn.testing import FailingAllocator

TOKENS = np.random.default_rng(0).integers(8, 250, 4000).tolist()
RECURRENT, WINDOWED = "qwen3_5_text", "gemma4_text"
OPENING = "<think>\n\n</think>\n\n"
# As Qwen's does, it opens each answer with tokens that it leaves out of old ones.
REWRITING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ " + repr(OPENING) + " }}{% endif %}"
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def folder(family, template, context):
        sizes = {"max_position_embeddings": context}
        if family == WINDOWED:
            sizes["vocab_size_per_layer_input"] = 512
        return write_chat_model(tmp_path_factory.mktemp(family), family, template=template, **sizes)

    return folder


@pytest.fixture
def open_model(load, folders):
    def run(family=RECURRENT, template="plain", context=8192, **options):
        return load(
            folders(family, template, context),
            **{"backend": "cpu", "weights": "int4", "kv": "int8"} | options,
        )

    return run


def answered(stream):
    "".join(stream)
    return stream


def read_for(chat, tokens):
    """The logits after feeding these, and how many tokens the model had to read for them."""
    before = chat._sequence.computed
    return chat.feed(tokens), chat._sequence.computed - before


def afresh(model, tokens):
    decoder = model._scheduler.failover.decoder
    with decoder.manager.new() as cache:
        return decoder.forward([(cache, tokens)])[0]


def shared(a, b):
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@pytest.fixture
def nine(monkeypatch):
    """As many as Qwen3.5-0.8B gets."""
    monkeypatch.setattr(snapshots, "_MOST", 9)


@pytest.mark.parametrize("template", ["plain", REWRITING], ids=["plain", "rewriting"])
@pytest.mark.parametrize("family", [RECURRENT, WINDOWED])
def test_each_turn_reads_only_what_is_new_even_after_resume(open_model, nine, tmp_path, family, template):
    model = open_model(family, template)
    chat = model.conversation(system="Be brief.")
    for turn in range(11):
        if turn == 10:
            chat.save(tmp_path / "chat")
            chat = open_model(family, template).resume(tmp_path / "chat")
        before = chat.tokens
        stats = answered(chat.send(f"Question {turn}: what is the time?", max_tokens=70)).stats
        new = stats.prompt_tokens - shared(before, chat.tokens)
        assert stats.prefilled_tokens - new in (0, 1)  # the last token of an answer has not been read yet
    np.testing.assert_array_equal(chat.feed([9]), afresh(model, chat.tokens))


def test_an_answer_that_ends_at_a_stop_string_is_not_read_again(open_model):
    model = open_model()
    text = answered(model.generate("?", max_tokens=60)).text
    chat = model.conversation()
    assert (answer := answered(chat.send("?", stop=text[40:46]))).text == text[:40]
    logits, count = read_for(chat, [7])
    # The text may end within a token, and that rest is new.
    assert count == len(chat.tokens) - shared(answer._answer.tokens.tolist(), chat.tokens) <= 4
    np.testing.assert_array_equal(logits, afresh(model, chat.tokens))


@pytest.mark.parametrize("family", [RECURRENT, WINDOWED])
def test_retry_and_undo_do_not_read_the_prompt_again(open_model, nine, family):
    model = open_model(family)
    chat = model.conversation()
    chat.feed(TOKENS[:300])
    first = answered(chat.send("A long question. " * 9, max_tokens=80))
    again = answered(chat.retry(max_tokens=80))
    assert (again.stats.prefilled_tokens, again.tokens) == (1, first.tokens)
    for more in (TOKENS[300:301], TOKENS[400:600], TOKENS[700:701]):
        chat.undo()
        logits, count = read_for(chat, more)
        assert count == len(more)
        np.testing.assert_array_equal(logits, afresh(model, chat.tokens))


@pytest.mark.parametrize("family", ["lfm2", WINDOWED])
def test_a_prompt_that_parts_from_a_long_one_reads_at_most_512_tokens_again(open_model, nine, family):
    model = open_model(family)
    (long := model.conversation()).feed(TOKENS)
    for cut in (3999, 300, 3583, 1024, 2559, 1535):
        logits, count = read_for(model.conversation(), [*TOKENS[:cut], 7])
        assert count - 1 <= min(cut, 512)
    np.testing.assert_array_equal(logits, afresh(model, [*TOKENS[:cut], 7]))
    assert len(long) == len(TOKENS)


def test_prompts_share_a_system_prompt_in_a_batch_and_one_after_another(open_model, nine):
    prompts = [
        [{"role": "system", "content": "Rule. " * 50}, {"role": "user", "content": x * 20}] for x in "wxyz"
    ]
    model = open_model()
    streams = [answered(model.generate(each, max_tokens=5)) for each in prompts]
    assert [each.stats.prefilled_tokens < 40 for each in streams] == [False, False, True, True]

    model, read = open_model(), []
    decoder = model._scheduler.failover.decoder
    forward = decoder.forward
    decoder.forward = lambda batch, **x: (
        read.extend(len(tokens) for _, tokens in batch) or forward(batch, **x)
    )
    assert model.generate_batch(prompts, max_tokens=5) == [each.text for each in streams]
    assert sum(read) < streams[0].stats.prompt_tokens + 4 * 45


def test_snapshots_thin_out_evenly_and_are_bounded_over_all_sequences(open_model, monkeypatch):
    monkeypatch.setattr(snapshots, "_MOST", 4)
    model = open_model("lfm2")
    (chat := model.conversation()).feed(TOKENS)
    assert max(np.diff([0, *map(len, chat._sequence.snapshots), len(TOKENS)])) == 1024
    for number in range(12):
        answered(model.generate(f"{number} " * 20, max_tokens=2))
    slots = model._scheduler.failover.decoder.manager._state.slots
    assert slots.size <= 4 + 3  # and the conversation's own, and the two of an answer's step
    model.trim()
    assert slots.size == 1


def test_snapshots_give_way_to_tokens_under_a_budget(open_model):
    model = open_model()
    right = (chat := model.conversation()).feed(TOKENS[:2000])
    with_snapshots = model.cache_nbytes
    model.trim()
    assert model.cache_nbytes < with_snapshots
    model = open_model(budget=with_snapshots)  # which has to hold the working memory too
    chat = model.conversation()
    for start in range(0, 2000, 250):
        logits = chat.feed(TOKENS[start : start + 250])
    np.testing.assert_array_equal(logits, right)
    assert chat._sequence.computed == 2000


def test_unused_memory_goes_before_any_snapshot(open_model):
    """Such as a draft's activations, which would otherwise cost an `undo` its snapshot."""
    chat = open_model(allocator=(allocator := FailingAllocator())).conversation()
    chat.feed(TOKENS[:60])
    with allocator.failing(after=0, once=True):
        chat.feed(TOKENS[60:70])
    chat.undo()
    assert allocator.faults and read_for(chat, [7])[1] == 1


def test_large_slices_give_way_to_snapshots_under_a_budget(open_model, nine):
    chat = open_model(budget="2500KB").conversation()
    chat.feed(TOKENS[:4000])
    lengths = [0, *map(len, chat._sequence.snapshots), 4000]
    assert np.diff(lengths).max() <= 512


def test_a_finished_prompts_pages_go_before_a_conversations_snapshots(open_model):
    """LFM2's snapshots are tiny beside its pages, so dropping them makes no room."""
    model = open_model("lfm2", kv="float32", budget="900KB", prefill_size=64)
    chat = model.conversation()
    chat.feed(TOKENS[:600]), chat.feed(TOKENS[600:700])
    for letter in "xyz":
        answered(model.generate(letter * 1200, max_tokens=1))
    chat.undo()
    logits, count = read_for(chat, [7])
    assert count == 1
    model.trim()  # for the reference's room
    np.testing.assert_array_equal(logits, afresh(model, chat.tokens))


def test_undo_after_resume_is_right(open_model, tmp_path):
    model = open_model()
    chat = model.conversation()
    chat.feed(TOKENS[:90]), chat.feed(TOKENS[90:150])
    chat.save(tmp_path / "chat")
    chat = open_model().resume(tmp_path / "chat")
    assert read_for(chat, [7])[1] == 1
    chat.undo(), chat.undo()
    np.testing.assert_array_equal(chat.feed([7]), afresh(model, [*TOKENS[:90], 7]))


@pytest.mark.parametrize("family", [RECURRENT, WINDOWED])
def test_after_a_slide_the_model_has_seen_only_the_first_and_the_latest(open_model, family):
    model = open_model(family, context=256, on_full="slide")
    chat = model.conversation()
    for start in range(0, 700, 70):
        logits = chat.feed(TOKENS[start : start + 70])
    np.testing.assert_array_equal(logits, afresh(model, TOKENS[:64] + TOKENS[64 + 5 * 96 : 700]))
    for _ in range(3):
        chat.undo()
    np.testing.assert_array_equal(
        chat.feed([7]), afresh(model, [*TOKENS[:64], *TOKENS[64 + 3 * 96 : 490], 7])
    )


def test_a_lost_device_takes_the_snapshots_and_no_token(open_model, monkeypatch):
    def lost(*_):
        raise DeviceLost("it is gone")

    model = open_model(backend="auto", weights="float32", kv="float32")
    chat = model.conversation()
    chat.feed(TOKENS[:40]), chat.feed(TOKENS[40:60])
    right, first = afresh(model, [*TOKENS[:40], 7]), model.report.backend
    monkeypatch.setattr(model._scheduler.failover.decoder.executor, "run", lost)
    chat.feed([8])
    chat.undo(), chat.undo()
    assert model.report.backend != first
    np.testing.assert_allclose(chat.feed([7]), right, atol=1e-3)


def test_a_budget_counts_the_two_slots_of_a_step(open_model):
    with pytest.raises(edgeattn.BadInput, match="below one chunk"):
        open_model(budget=open_model()._scheduler.failover.decoder.manager.nbytes_for(1) - 1)
