import numpy as np
import pytest

import edgeattn
from edgeattn.text.options import settle
from edgeattn.text.sampling import Sampler

NO_PROMPT = np.empty(0, np.int32)


@pytest.fixture(autouse=True, params=["", "portable"])
def isa(request, monkeypatch):
    monkeypatch.setenv("EDGEATTN_CPU_ISA", request.param)


def sampler(prompt=NO_PROMPT, **options):
    return Sampler(settle(options, {}, ()), prompt)


def by_sorting(logits, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)[:top_k]
    chances = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    chances /= chances.sum()
    chances[np.cumsum(chances) - chances >= top_p] = 0
    chances[chances < min_p * chances[0]] = 0
    expected = np.zeros(len(logits))
    expected[order] = chances / chances.sum()
    return expected


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_k": 700},
        {"top_p": 0.6},
        {"top_p": 0.01},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8},
        {"min_p": 0.1},
        {"min_p": 1},
        {"temperature": 2, "top_p": 0.3, "min_p": 0.2},
        {"temperature": 2, "top_p": 0.9, "min_p": 0.2},
    ],
)
def test_draws_follow_the_distribution_that_sorting_gives(options):
    logits = np.random.default_rng(0).normal(0, 3, 2500).astype(np.float32)
    logits[-1], logits[7] = logits.max() + 0.1, -np.inf
    draw, draws = sampler(seed=1, **options), 3000
    counts = np.bincount([draw(logits) for _ in range(draws)], minlength=len(logits))
    expected = by_sorting(logits, **options) * draws
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) < 4 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize("top_p", [1.0, 0.98, 0.9, 0.585, 0.565])
def test_many_unlikely_tokens_count_for_what_they_weigh_together(top_p):
    logits = np.linspace(-13.6, -13.1, 50_000, dtype=np.float32)
    logits[:2] = 0, -0.4  # the first has 57.1% of all, and 59.9% of these two
    draw, draws = sampler(temperature=1, top_p=top_p, seed=1), 2000
    counts = np.bincount(np.minimum([draw(logits) for _ in range(draws)], 2), minlength=3)
    expected = np.add.reduceat(by_sorting(logits, top_p=top_p), [0, 1, 2]) * draws
    assert (np.abs(counts - expected) <= 3 * np.sqrt(expected)).all()


@pytest.mark.native
@pytest.mark.parametrize("size", [1, 63, 64, 65, 65_535, 65_536, 262_145])
def test_any_token_of_any_vocabulary_can_be_drawn(size):
    for token in {0, size // 2, size - 1}:
        logits = np.full(size, -200, np.float32)
        logits[token] = -100
        assert [sampler(**each)(logits) for each in ({}, {"top_p": 0.9}, {"top_k": 2})] == [token] * 3


@pytest.mark.native
def test_top_k_keeps_those_that_tie_with_its_last():
    draw, logits = sampler(top_k=2, seed=0), np.array([0.9, 1, 0.8, 0.9], np.float32)
    assert {draw(logits) for _ in range(200)} == {0, 1, 3}


def test_a_seed_repeats_its_draws():
    logits = np.zeros(1000, np.float32)
    first, again, other = ([*map(sampler(temperature=1, seed=seed), [logits] * 9)] for seed in (5, 5, 6))
    assert first == again != other


def test_the_penalty_lowers_tokens_of_the_prompt_and_of_the_answer_once():
    logits = np.array([4, 3, 2.5, 0], np.float32)
    draw = sampler(np.array([0, 0], np.int32), repetition_penalty=2)
    assert [draw(logits) for _ in range(4)] == [1, 2, 0, 0]
    assert sampler(np.array([0]), repetition_penalty=2)(np.array([-2, -3], np.float32)) == 1


@pytest.mark.native
@pytest.mark.parametrize("temperature", [1e-30, 1e-5, 1e30])
def test_extreme_temperatures_give_a_token(temperature):
    token = sampler(temperature=temperature, top_p=0.5)(np.array([0, 9, -3e38], np.float32))
    assert token == 1 or (temperature > 1 and token == 0)


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(edgeattn.Error, match="nan"):
        sampler()(np.array([0, np.nan], np.float32))


def test_the_model_s_defaults_yield_to_the_caller():
    settings = settle({"top_p": 0.5, "top_k": None}, {"temperature": 0.6, "top_p": 0.9, "top_k": 20}, [2])
    assert (settings.temperature, settings.top_p, settings.top_k) == (0.6, 0.5, 20)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_p": 90},
        {"min_p": 1.5},
        {"top_k": 1.5},
        {"max_tokens": 0},
        {"repetition_penalty": 0},
        {"seed": -1},
        {"stop": ""},
        {"stop": [3]},
        {"max_new_tokens": 3},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        settle(options, {}, ())
