"""Speculation never changes an answer. What it would have been is always that of `speculate=False`."""

import functools
import random

import numpy as np
import pytest

import edgeattn
import support
from chatmodels import write_chat_model
from commands import edgeattn_here
from edgeattn.decode import drafter
from edgeattn.decode.drafter import MOST_DRAFTED, Drafter

pytestmark = pytest.mark.native

FAMILIES = ["llama", "gemma3_text", "qwen3_5_text"]  # dense, windowed and recurrent
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 5}
SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 6, "maxItems": 6}
TOOL = {"name": "go", "parameters": {"type": "object", "properties": {"ways": SCHEMA}, "required": ["ways"]}}
OPTIONS = {
    "greedy": {},
    "sampled": SAMPLED,
    "penalties": SAMPLED | {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    "logprobs": {"logprobs": 3},
    "schema": SAMPLED | {"json_schema": SCHEMA},
    "tool": SAMPLED | {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required"},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def folder(family, **settings):
        settings = {"max_position_embeddings": 2048, "tie_word_embeddings": False} | settings
        return write_chat_model(tmp_path_factory.mktemp(family), family, **settings)

    return folder


@pytest.fixture
def open_model(load, folders):
    def run(family, settings=(), **options):
        options = {"backend": "cpu", "weights": "int8", "kv": "int8"} | options
        return load(folders(family, **dict(settings)), **options)

    return run


@pytest.fixture
def foresee(monkeypatch):
    """Random weights copy nothing. So drafts come from earlier answers, with mistakes in them."""
    seen, rng = [], random.Random(0)

    def draft(self):
        at = len(self._tokens)
        right = next((each[at:] for each in seen if each[:at] == self._tokens), [])
        guesses = [*right, *range(20, 40)][: rng.randint(0, MOST_DRAFTED)]
        return [9 if rng.random() < 0.1 else each for each in guesses]

    def run(stream):
        "".join(stream)
        seen.append(stream._answer.tokens.tolist())
        return stream

    monkeypatch.setattr(Drafter, "draft", draft)
    return run


def outcome(stream):
    "".join(stream)
    stats = stream.stats
    calls = [(each.name, each.arguments) for each in stream.tool_calls]
    counts = stats.finish, stats.answer_tokens, stats.decode_steps, stats.dropped_tokens
    return stream.tokens, stream.text, stream.logprobs, calls, counts


def assert_same(model, foresee, prompt="Hello", *, mistakes=1, **options):
    options = {"max_tokens": 90} | options
    plain, fast = (
        foresee(model.generate(prompt, speculate=False, **options)),
        model.generate(prompt, **options),
    )
    assert outcome(fast) == outcome(plain)
    assert (
        plain.stats.drafted_tokens == 0 < fast.stats.accepted_tokens <= fast.stats.drafted_tokens - mistakes
    )
    return fast


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_option_gives_another_answer(open_model, foresee, family, options):
    assert_same(open_model(family), foresee, **OPTIONS[options])


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_stop_short_of_an_int4_page_s_ageing(open_model, foresee, family):
    """Each has a model of its own, since a reused prefix may have aged further."""
    prompt, options = "Hello there. " * 18, {"max_tokens": 200, "logprobs": 1, **SAMPLED}
    plain = foresee(open_model(family, kv="int4").generate(prompt, speculate=False, **options))
    fast = open_model(family, kv="int4").generate(prompt, **options)
    assert outcome(fast) == outcome(plain)
    assert fast.stats.accepted_tokens and fast.stats.prompt_tokens + fast.stats.answer_tokens > 384


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stop_string_or_token_ends_an_answer_within_a_draft(open_model, foresee, family):
    model = open_model(family)
    whole = foresee(model.generate("Hello", max_tokens=90, speculate=False, **SAMPLED))
    for at in (30, 41, 52):
        assert assert_same(model, foresee, stop=whole.text[at : at + 4], **SAMPLED).text == whole.text[:at]
    last_new = [*dict.fromkeys(whole.tokens)][-1]
    assert assert_same(model, foresee, stop_tokens=[last_new], **SAMPLED).stats.finish == "stop"


@pytest.mark.parametrize("on_full", ["error", "slide"])
@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_stop_short_of_a_full_context_and_of_a_slide(open_model, foresee, family, on_full):
    model = open_model(family, {"max_position_embeddings": 100}, on_full=on_full)
    stats = assert_same(model, foresee, max_tokens=200, logprobs=1).stats
    assert stats.dropped_tokens if on_full == "slide" else stats.finish == "context"


def test_drafts_stop_short_of_ropes_switch(load, foresee, tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    model = load(write_chat_model(tmp_path, "phi3", original_max_position_embeddings=64, rope_scaling=rope))
    assert model._scheduler.failover.decoder.rope_switch == 64
    for prompt in ("a", "Hello", "Hello there"):
        assert_same(model, foresee, prompt, logprobs=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_chat_goes_on_alike_and_each_turn_reads_only_what_is_new(open_model, foresee, tmp_path, family):
    def chat(speculate):
        model, record = open_model(family), []
        conversation = model.conversation()
        for turn in range(8):
            answer = conversation.send(
                f"Question {turn}", max_tokens=80, speculate=speculate, stop=["a", "zz"][turn % 2 :]
            )
            record.append((foresee(answer).tokens, answer.stats.prefilled_tokens))
            if turn == 3:
                conversation.save(tmp_path / "chat")
                conversation = open_model(family).resume(tmp_path / "chat")
        with conversation.send("Enough", speculate=speculate, max_tokens=60) as answer:
            pieces = [next(answer) for _ in range(9)] if speculate else list(answer)[:9]
        conversation.undo()
        return record, pieces, conversation.feed([7]).tolist(), conversation.tokens

    assert chat(False) == chat(True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reader_may_stop_within_a_draft(open_model, foresee, family):
    model = open_model(family)
    foresee(model.generate("Hello", max_tokens=60, speculate=False))
    for count in range(2, 12):
        results = []
        for speculate in (False, True):
            conversation = model.conversation()
            with conversation.send("Hello", speculate=speculate) as answer:
                results.append([next(answer) for _ in range(count)])
            results.append(conversation.feed([7]).tolist())
        assert results[:2] == results[2:]


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_in_a_batch_draft_side_by_side(open_model, foresee, family):
    model, prompts = open_model(family, prefill_size=24), ["One", "Two " * 20, "Three"]
    alone = [
        foresee(model.generate(each, max_tokens=60, speculate=False, **SAMPLED)).text for each in prompts
    ]
    steps = model._scheduler._steps
    assert model.generate_batch(prompts, max_tokens=60, **SAMPLED) == alone
    assert model._scheduler._steps - steps < 55


@pytest.mark.parametrize("error", [edgeattn.OutOfMemory, MemoryError])
@pytest.mark.parametrize("family", FAMILIES)
def test_memory_that_runs_out_in_a_drafts_step_costs_only_the_draft(open_model, foresee, family, error):
    model = open_model(family)
    plain = foresee(model.generate("Hello", max_tokens=90, speculate=False))
    executor, rng = model._scheduler.failover.decoder.executor, random.Random(0)

    def run(step, chunks, ids, rows, run=executor.run):
        logits = run(step, chunks, ids, rows)
        if len(rows) > 1 and rng.random() < 0.5:
            raise error("there is no more")
        return logits

    executor.run, conversation = run, model.conversation()
    fast = conversation.send("Hello", max_tokens=90)
    assert outcome(fast) == outcome(plain)
    assert fast.stats.accepted_tokens
    assert conversation._sequence.computed < fast.stats.prompt_tokens + 90 + 2 * fast.stats.drafted_tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_a_budget_slides_at_the_same_place(open_model, foresee, family):
    model = open_model(family, budget="200k", on_full="slide", kv="float32")
    # With recurrent state, so small a budget seldom has room to take a draft back.
    assert assert_same(
        model, foresee, mistakes=family != "qwen3_5_text", max_tokens=450, logprobs=1
    ).stats.dropped_tokens


@pytest.mark.parametrize(
    "backend", ["cpu", "reference", "vulkan", pytest.param("opencl", marks=pytest.mark.slow)]
)
def test_it_is_the_default_only_where_rounding_cannot_change_an_answer(load, foresee, backend):
    model = load(backend=support.need_backend(backend))
    plain = foresee(model.generate("Hello", max_tokens=20, speculate=False))
    assert bool(foresee(model.generate("Hello", max_tokens=20)).stats.drafted_tokens) == (backend == "cpu")
    asked = foresee(model.generate("Hello", max_tokens=20, speculate=True))
    assert asked.stats.accepted_tokens and asked.tokens == plain.tokens
    with pytest.raises(edgeattn.BadInput, match="speculate"):
        model.generate("Hello", speculate="yes")


def test_run_says_what_was_accepted(folder, foresee, load):
    foresee(load(weights="int8", kv="int8").generate("Hello", max_tokens=30, speculate=False))
    run = functools.partial(edgeattn_here, "run", folder, "Hello", "--max-tokens", 30, "--backend", "cpu")
    fast, plain = run(), run("--no-speculate")
    assert fast.stdout == plain.stdout
    assert " drafted | cache" in fast.stderr.splitlines()[-1] and "drafted" not in plain.stderr


def steps_and_rows(prompt, answer):
    """What the model would have to run for an answer that is known."""
    guessing, at, steps, rows = Drafter(np.array(prompt), rereads=False), 0, 0, 0
    while at < len(answer):
        draft = guessing.draft()
        steps, rows = steps + 1, rows + 1 + len(draft)
        for guess, token in zip([*draft, None], answer[at:], strict=False):
            guessing.add(token)
            at += 1
            if guess != token:
                break
    return steps, rows


TEXT = random.Random(0).choices(range(150_000), k=400)


def test_a_copy_takes_few_steps_and_wastes_few_rows():
    steps, rows = steps_and_rows(TEXT, TEXT[50:370])
    assert steps < 320 / 10 and rows < 320 + 20


@pytest.mark.parametrize("edit", [[], [7], [7, 8]], ids=["deleted", "replaced", "inserted"])
def test_a_copy_is_taken_up_again_after_an_edit(edit):
    edited = [token for at in range(0, 400, 25) for token in TEXT[at : at + 24] + edit]
    steps, rows = steps_and_rows(TEXT, edited)
    assert steps + drafter._ROW_COST * (rows - steps) < len(edited) / 1.9


def test_drafts_are_shorter_where_a_wrong_one_costs_more():
    lengths = []
    for rereads in (False, True):
        guessing = Drafter(np.array(TEXT + TEXT[:10]), rereads=rereads)
        guessing.add(TEXT[10])
        lengths.append(len(draft := guessing.draft()))
        assert draft == TEXT[11 : 11 + len(draft)]
    assert lengths[0] > lengths[1] > 0


def test_a_repetition_is_drafted_beyond_its_period():
    assert steps_and_rows([1], [5, 6, 7] * 100)[0] < 30


def test_drafting_rests_while_it_loses_and_wakes_for_a_copy():
    noise = random.Random(0).choices(range(12), k=1000)  # every token matches, and none goes on
    steps, rows = steps_and_rows(noise[:500], noise[500:])
    assert rows - steps < 25
    assert steps_and_rows(noise[:500], noise[500:] + noise[:200])[0] < steps + 50
