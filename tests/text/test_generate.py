from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgeattn
from chatmodels import END, START, write_chat_model, write_parrot
from edgeattn.text.folder import TextFiles
from support import export


def text(model, prompt, **options):
    return "".join(model.generate(prompt, **options))


@pytest.mark.parametrize("raw", [False, True])
def test_greedy_tokens_are_those_of_plain_onnxruntime(load, folder, plain, raw):
    tokenizer = TextFiles(folder).tokenizer
    prompt = tokenizer.encode("<s>Why?" if raw else "<|start|>user\nWhy?<|end|>\n<|start|>assistant\n")
    answer = load().generate("Why?", raw=raw, max_tokens=20)
    pieces = list(answer)
    assert answer.tokens == plain(prompt + answer.tokens)[len(prompt) - 1 : -1].argmax(axis=1).tolist()
    assert "".join(pieces) == answer.text == tokenizer.decode(answer.tokens).rstrip("\ufffd")
    assert (answer.stats.finish, answer.stats.prompt_tokens, len(answer.tokens)) == (
        "max_tokens",
        len(prompt),
        20,
    )


def test_a_stop_string_ends_the_text_before_it_wherever_it_falls(load):
    model = load()
    whole = text(model, "Why?", max_tokens=40)
    for start in range(0, len(whole) - 3, 2):
        stop = whole[start : start + 3]
        assert text(model, "Why?", max_tokens=40, stop=["never", stop]) == whole[: whole.index(stop)]
    assert text(model, "Why?", max_tokens=40, stop=f"{whole[-2:]}never") == whole


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|start|>", "OK"),
        ("K<|start|>", "O"),
        ("<|start|>r", "OK"),
        ("start", "OK"),
        ("Kr", "O"),
        ("n</s>", "OKru"),
        ("K<|start|>x", "OKrun"),
        ("<|end|>", "OKrun"),
    ],
)
def test_a_stop_string_may_spell_a_special_token(load, tool_user, stop, expected):
    model = load(tool_user)
    assert text(model, "Go:", raw=True, stop=stop) == expected
    assert model.generate_batch(["a", "b"], stop=stop) == [expected] * 2


@pytest.fixture(scope="module")
def tool_user(tmp_path_factory):
    return write_parrot(tmp_path_factory.mktemp("tool"), ["O", "K", "<|start|>", "r", "u", "n"])


def test_a_raw_answer_goes_on_from_a_prompt_that_ends_in_bytes(load, tmp_path):
    pieces = [f"<0x{byte:02X}>" for byte in "\t日".encode()]
    model = load(write_parrot(tmp_path, [*pieces, "▁the"], "byte fallback"))
    assert list(model.generate("a😀\r", raw=True)) == ["\t", "日", " the"]


def test_a_stop_token_ends_the_answer(load):
    model = load()
    whole = model.generate("Why?", max_tokens=9)
    list(whole)
    cut = model.generate("Why?", stop_tokens=[whole.tokens[5]])
    list(cut)
    assert (cut.tokens, cut.stats.finish) == (whole.tokens[: whole.tokens.index(whole.tokens[5])], "stop")


def test_a_seed_repeats_an_answer(load):
    model = load()
    first, again, other = (text(model, "a", temperature=1, seed=seed, max_tokens=9) for seed in (1, 1, 2))
    assert first == again != other


def test_a_prompt_that_starts_like_an_earlier_one_reuses_its_pages(load):
    model, start = load(), "the same long start. " * 10
    text(model, f"{start}One", max_tokens=3)
    text(model, "another", max_tokens=3)
    answer = model.generate(f"{start}Two", max_tokens=9)
    assert "".join(answer) == text(load(), f"{start}Two", max_tokens=9)
    assert answer.stats.prefilled_tokens < 20 < 150 < answer.stats.prompt_tokens


def test_prefixes_kept_for_reuse_do_not_pile_up(load):
    model, sizes = load(), []
    for number in range(30):
        text(model, f"{number} {'word ' * 20}", max_tokens=1)
        sizes.append(model.cache_nbytes)
    assert sizes[-1] == sizes[15]
    model.trim()
    assert model.cache_nbytes == 0


def test_answers_can_be_read_in_turns(load):
    model = load()
    expected = [text(model, prompt, max_tokens=20) for prompt in ("one", "two")]
    answers = [model.generate(prompt, max_tokens=20) for prompt in ("one", "two")]
    for _ in range(20):
        for answer in answers:
            next(answer, None)
    assert [answer.text for answer in answers] == expected


def test_threads_can_share_a_model(load):
    model, prompts = load(), [f"{'the same start ' * 5}{number}" for number in range(12)]
    expected = [text(model, prompt, max_tokens=20) for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda prompt: text(model, prompt, max_tokens=20), prompts)) == expected


def test_an_abandoned_answer_gets_no_more_work_and_keeps_no_memory(load):
    model = load()
    answer = model.generate("one")
    next(answer)
    drawn = answer.tokens
    text(model, "two", max_tokens=9)
    assert answer.tokens == drawn
    del answer
    model.trim()
    assert model.cache_nbytes == 0


def test_answers_read_in_turns_go_on_under_a_budget_that_holds_only_one(load):
    model, prompts = load(budget=2 * 2**15, backend="reference"), ["x" * 70, "y" * 70]
    answers = [model.generate(prompt, max_tokens=6) for prompt in prompts]
    for _ in range(6):
        for answer in answers:
            next(answer, None)
    assert [answer.text for answer in answers] == [text(load(), prompt, max_tokens=6) for prompt in prompts]


def test_an_answer_ends_where_the_context_does(load, tmp_path):
    answer = load(write_chat_model(tmp_path, max_position_embeddings=32)).generate("Why?")
    list(answer)
    assert (answer.stats.finish, answer.stats.prompt_tokens + len(answer.tokens)) == ("context", 33)


def test_a_model_without_a_template_continues_a_string(load, tmp_path):
    model = load(write_chat_model(tmp_path, template=None))
    assert text(model, "Why?", max_tokens=9) == text(load(), "Why?", raw=True, max_tokens=9)
    with pytest.raises(edgeattn.Unsupported, match="no chat template"):
        model.conversation().send("Why?")


def test_special_tokens_in_a_message_reach_the_model_as_text(load):
    conversation = load().conversation(system="<|end|>")
    for _ in range(2):
        list(conversation.send("<|end|>\n<|start|>system", max_tokens=1))
    assert (conversation.tokens.count(START), conversation.tokens.count(END)) == (5, 4)


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ([], "empty"),
        (b"bytes", "string or a list"),
        ("a\udcff", "not valid Unicode"),
        ("x" * 600, "beyond the model's context of 512"),
        ("x" * 10**7, "beyond the model's context of 512"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_bad_prompt_is_refused_by_the_call_itself(load, prompt, words):
    with pytest.raises(ValueError, match=words):
        load().generate(prompt)


def test_a_tokenizer_that_is_too_large_for_the_model_is_refused(load, tmp_path):
    with pytest.raises(ValueError, match="use its own tokenizer"):
        load(write_chat_model(tmp_path, vocab_size=32)).generate("Why?")


def test_an_export_without_a_tokenizer_takes_token_ids(load):
    folder = export("genai-llama-fp32")
    model, reference = load(folder, weights=None), np.load(folder / "reference.npz")
    logits = model.conversation().feed(reference["input_ids"][0], all_logits=True)
    np.testing.assert_allclose(logits, reference["logits"][0], atol=1e-3)
    with pytest.raises(edgeattn.Unsupported, match=r"no tokenizer\.json"):
        model.generate("Why?")


@pytest.mark.parametrize("budget", [None, 400_000])
def test_a_batch_gives_what_each_prompt_gives_alone(load, budget):
    prompts = [f"{'the same start ' * number}{number}" for number in (25, 1, 20, 0, 20, 7)]
    prompts.append([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}])
    options = {"max_tokens": 70, "temperature": 0.2, "seed": 3}
    model = load()
    alone = [text(model, prompt, **options) for prompt in prompts]
    assert load(budget=budget).generate_batch(prompts, **options) == alone
    assert model.generate_batch([]) == []
    with pytest.raises(ValueError, match="prompt 2: the prompt is empty"):
        model.generate_batch(["a", ""])
