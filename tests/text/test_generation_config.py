"""generation_config.json means what transformers means by it."""

import json
import shutil

import numpy as np
import pytest

import edgeattn
from chatmodels import need_transformers
from edgeattn.text.folder import TextFiles
from edgeattn.text.generation_config import NOT_APPLIED, OF_BEAMS
from edgeattn.text.options import settle
from edgeattn.text.processors import LogitsProcessor
from edgeattn.text.sampling import Sampler

RULES = [
    {"repetition_penalty": 1.4},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2},
    {"no_repeat_ngram_size": 5},
    {"suppress_tokens": [0, 3, 99, -1]},
    {"begin_suppress_tokens": [1, 4]},
    {"bad_words_ids": [[2], [1], [3, 4], [0, 0, 1]]},
    {"sequence_bias": [[[1], -2.0], [[3, 1], 1.5], [[1, 3, 4], 3.0]]},
    {"min_new_tokens": 4},
    {"min_length": 9},
    {"min_length": 20, "min_new_tokens": 2},
]
APPLIED = """do_sample temperature top_k top_p min_p max_new_tokens stop_strings eos_token_id"""
HARMLESS = """
    use_mtp use_cache cache_implementation cache_config max_cache_len renormalize_logits output_attentions
    output_hidden_states output_scores output_logits return_dict_in_generate pad_token_id bos_token_id
    decoder_start_token_id is_assistant num_assistant_tokens num_assistant_tokens_schedule
    assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
    assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type compile_config
    disable_compile continuous_batching_config low_memory prefill_chunk_size transformers_version
"""


def settings_of(folder, fields, name="generation_config.json", vocab_size=6, **options):
    (folder / name).write_text(json.dumps(fields))
    config = TextFiles(folder).generation
    return settle(options, config.defaults(options, vocab_size), config.stop_tokens)


@pytest.fixture
def configured(folder, tmp_path):
    def run(**fields):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(fields))
        return tmp_path

    return run


@pytest.fixture(scope="module")
def their_scores(folder):
    """The function from tokens and logits to scores that transformers' `generate` would use."""
    transformers = need_transformers()
    import torch

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def run(fields, prompt, **options):
        model.generation_config = transformers.GenerationConfig(**fields)
        ids = torch.tensor([prompt])
        processors = model.generate(
            ids,
            custom_generate=lambda *_, logits_processor, **__: logits_processor,
            max_new_tokens=99,
            **options,
        )
        return lambda tokens, logits: processors(torch.tensor([tokens]), torch.tensor(logits[None]))[
            0
        ].numpy()

    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "fields", [*RULES, {key: value for each in RULES for key, value in each.items()}], ids=str
)
def test_the_logits_are_changed_as_transformers_changes_them(tmp_path, their_scores, fields):
    fields, rng, tokens = fields | {"eos_token_id": [2, 5]}, np.random.default_rng(0), [1, 3, 1]
    ours, theirs = (
        LogitsProcessor(settings_of(tmp_path, fields), np.array(tokens)),
        their_scores(fields, tokens),
    )
    for token in [3, 4, 0, 0, *rng.choice([0, 1, 3], 40).tolist()]:
        logits = rng.normal(0, 2, 6).astype(np.float32)
        np.testing.assert_allclose(ours(logits), theirs(tokens, logits), atol=1e-6)
        ours.add(token)
        tokens = [*tokens, token]
    assert LogitsProcessor.is_needed(settings_of(tmp_path, fields))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"do_sample": True}, {}),
        ({}, {"temperature": 2.0}),
        ({"top_k": 5}, {"temperature": 2.0}),
        ({"top_k": 5, "temperature": 0.3}, {"top_p": 0.999}),
        ({"do_sample": True, "top_k": 0, "min_p": 0.3}, {}),
        ({"do_sample": True, "top_p": 0.0}, {}),
        ({"do_sample": True, "temperature": 1.5, "top_p": 0.5, "min_p": 0.3, "suppress_tokens": [7]}, {}),
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(tmp_path, their_scores, fields, options):
    logits = np.random.default_rng(0).normal(0, 1, 200).astype(np.float32)
    logits[7] = 4
    draw = Sampler(settings_of(tmp_path, fields, vocab_size=200, seed=1, **options), np.array([1]))
    counts = np.bincount([draw(logits) for _ in range(3000)], minlength=200)
    weights = np.exp(their_scores(fields, [1], do_sample=True, **options)([1], logits))
    expected = 3000 * weights / weights.sum()
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 3).all()


def test_every_field_of_transformers_is_applied_warned_of_or_harmless():
    fields = {name for name in vars(need_transformers().GenerationConfig()) if not name.startswith("_")}
    assert fields <= {*APPLIED.split(), *HARMLESS.split(), *NOT_APPLIED, *OF_BEAMS}.union(*RULES)


def test_an_answer_follows_the_file(load, configured):
    model = load()
    free = model.generate("Why?", max_tokens=20)
    stop = "".join(free)[6:9]
    limited = load(configured(max_new_tokens=3, suppress_tokens=free.tokens[:1], temperature=9))
    answer, longer = limited.generate("Why?"), limited.generate("Why?", max_tokens=5)
    list(answer), list(longer)
    assert (len(longer.tokens), longer.tokens[:3]) == (5, answer.tokens)
    assert free.tokens[0] not in longer.tokens
    stopped = load(configured(stop_strings=stop)).generate("Why?", max_tokens=20, stop=())
    assert "".join(stopped) == free.text[: free.text.index(stop)]


def test_one_file_counts(tmp_path):
    def top_k(fields, name):
        return settings_of(tmp_path, fields, name, temperature=1).top_k

    assert top_k({"top_k": 3}, "config.json") == 3
    assert top_k({"search": {"top_k": 4}}, "genai_config.json") == 4
    assert top_k({}, "generation_config.json") == 50


def test_genai_s_seed_is_followed(tmp_path):
    def seed(value):
        search = {"do_sample": True, "random_seed": value}
        return settings_of(tmp_path, {"search": search}, "genai_config.json").seed

    assert (seed(7), seed(-1)) == (7, None)


def test_fields_that_are_not_applied_are_named_once(load, configured, caplog):
    model = load(configured(num_beams=4, length_penalty=2, typical_p=0.5, eta_cutoff=0.0, max_length=100))
    model.generate_batch(["a", "b"], max_tokens=1)
    (warning,) = caplog.messages
    assert "generation_config.json sets max_length, num_beams, typical_p, length_penalty, which" in warning


def test_neutral_values_are_not_warned_of(load, configured, caplog):
    usual = need_transformers().GenerationConfig._get_default_generation_params()
    for more in ({}, {"max_length": 512, "length_penalty": 2, "early_stopping": True, "top_h": None}):
        list(load(configured(**usual | more)).generate("a", max_tokens=1))
    assert caplog.messages == []


@pytest.mark.parametrize(
    "fields",
    [
        {"do_sample": "false"},
        {"top_k": -1},
        {"temperature": "hot"},
        {"top_p": -1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"max_new_tokens": 0},
        {"min_new_tokens": -1},
        {"no_repeat_ngram_size": 1.5},
        {"stop_strings": [""]},
        {"eos_token_id": "2"},
        {"suppress_tokens": [[1]]},
        {"bad_words_ids": [1]},
        {"bad_words_ids": [[6]]},
        {"sequence_bias": [[[1], "up"]]},
        {"sequence_bias": {"1": 2}},
    ],
    ids=str,
)
def test_a_bad_value_s_error_names_the_file_and_the_field(tmp_path, fields):
    with pytest.raises(ValueError, match=f"generation_config.json, .*{next(iter(fields))}"):
        settings_of(tmp_path, {"do_sample": True} | fields)


def test_a_bad_value_that_is_not_used_does_no_harm(tmp_path):
    assert settings_of(tmp_path, {"top_k": -1}).temperature == 0
    assert settings_of(tmp_path, {"do_sample": True, "top_k": -1}, temperature=0).temperature == 0
    assert settings_of(tmp_path, {"do_sample": True, "top_k": -1}, top_k=3).top_k == 3


def test_banning_every_token_is_not_blamed_on_the_weights(tmp_path):
    draw = Sampler(settings_of(tmp_path, {"suppress_tokens": [0, 1]}), np.array([1]))
    with pytest.raises(edgeattn.Error, match="generation config"):
        draw(np.zeros(2, np.float32))
