"""Many answers at once, as a server has them."""

import asyncio
import functools
import json
import random
import sys
import threading
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

import edgeattn
from chatmodels import tokenizer_definition, write_chat_model
from edgeattn.text.tokenizer import Tokenizer

FAMILIES = ["llama", "gemma3_text", "qwen3_5_text"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda family: write_chat_model(tmp_path_factory.mktemp(family), family))


async def read(answer):
    return "".join([piece async for piece in answer])


def with_tasks(answers):
    async def main():
        return await asyncio.gather(*map(read, answers))

    return asyncio.run(main())


def with_threads(answers):
    with ThreadPoolExecutor(len(answers)) as threads:
        return list(threads.map("".join, answers))


@pytest.mark.parametrize("together", [with_tasks, with_threads])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_a_budget_that_holds_each_answer_alone_fails_none(load, folders, family, together, seed):
    def start(model, length, count):
        prompt = "".join(random.Random(length).choices("xyz ", k=length))
        return model.generate("A shared start of some length. " + prompt, raw=True, max_tokens=count)

    def opened(budget):
        return load(folders(family), backend="cpu", kv="int8", threads=1 + seed % 2, budget=budget)

    def holds_the_longest(kib):
        try:
            with opened(kib * 1024) as model:
                return bool(list(start(model, 150, 8)))
        except edgeattn.Error:
            return False

    rng = random.Random(seed)
    sizes = [(length, rng.randint(1, min(158 - length, 70))) for length in rng.sample(range(1, 150), 8)]
    roomy = opened(None)
    expected = ["".join(start(roomy, *each)) for each in sizes]
    least = bisect_left(range(512), True, key=holds_the_longest)
    model = opened(least * 1024 * (2 + seed) // 2)
    assert together([start(model, *each) for each in sizes]) == expected
    model.trim()
    assert model.cache_nbytes == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_prompt_holds_up_the_other_answers_for_one_slice_at_a_time(load, folders, family):
    model = load(folders(family), backend="cpu", prefill_size=32)
    decoder, steps = model._scheduler.failover.decoder, []
    forward, long = decoder.forward, model.generate("x" * 450, max_tokens=1)
    others = [model.generate(each, max_tokens=60) for each in "abc"]

    def recorded(batch, **options):
        steps.append((sum(len(tokens) for _, tokens in batch), [x.stats.answer_tokens for x in others]))
        return forward(batch, **options)

    async def main():
        with model._scheduler.lock:
            tasks = [asyncio.ensure_future(read(each)) for each in (*others, long)]
            await asyncio.sleep(0)
        await asyncio.gather(*tasks)

    decoder.forward = recorded
    asyncio.run(main())
    assert max(size for size, _ in steps) <= 32
    for (_, before), (_, after) in pairwise(steps):
        assert all(new > old for old, new in zip(before, after, strict=True) if 0 < old < 60)
    assert all(steps[6][1])  # long before the prompt's 15 slices are through


def test_other_threads_run_while_a_long_text_is_tokenized(tmp_path):
    tokenizer = Tokenizer(tmp_path, json.dumps(tokenizer_definition("byte level")).encode())
    word = tokenizer.encode("\nword")
    go, interval = threading.Event(), sys.getswitchinterval()
    (other := threading.Thread(target=go.wait)).start()
    sys.setswitchinterval(60)  # so it ends only if the tokenizer releases the GIL
    try:
        go.set()
        for _ in range(200):
            assert tokenizer.encode("\nword" * 4000) == word * 4000
            if not other.is_alive():
                return
        pytest.fail("the other thread never ran")
    finally:
        sys.setswitchinterval(interval)
