"""Answers that are read with `async for`, or inside `with`."""

import asyncio
import gc
import threading

import pytest

import edgeattn
from edgeattn.text.sampling import Sampler

PROMPTS = [f"Question {number}?" * (1 + number) for number in range(8)]


async def read(answer):
    return "".join([piece async for piece in answer])


def settle():
    for thread in threading.enumerate():
        if thread.name == "edgeattn answers":
            thread.join(30)
            assert not thread.is_alive()


def test_tasks_share_steps_and_each_gets_the_answer_that_it_would_get_alone(load):
    model, options = load(), {"max_tokens": 40, "temperature": 1, "seed": 1}
    expected = ["".join(model.generate(each, **options)) for each in PROMPTS]
    before = model._scheduler._steps

    async def main():
        with model._scheduler.lock:  # so that all have arrived before the first step
            tasks = [asyncio.ensure_future(read(model.generate(each, **options))) for each in PROMPTS]
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == expected
    assert model._scheduler._steps - before < 60


@pytest.mark.parametrize("how", ["async with", "with", "cancelled", "forgotten"])
def test_a_reader_that_goes_away_ends_the_work_and_frees_the_pages(load, monkeypatch, how):
    model, gone, sample = load(), threading.Event(), Sampler.__call__
    draws = []

    def slowly(sampler, logits):
        if len(draws) > 10:
            gone.wait(0.01)
        draws.append(None)
        return sample(sampler, logits)

    async def main():
        answer = model.generate("?")
        await anext(answer)
        if how == "async with":
            async with answer:
                pass
        elif how == "with":
            with answer:
                pass
        elif how == "cancelled":
            task = asyncio.ensure_future(read(answer))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        if "with" in how:
            assert not model._scheduler._requests and await read(answer) == ""
        return answer.stats

    monkeypatch.setattr(Sampler, "__call__", slowly)
    stats = asyncio.run(main())
    gc.collect()
    settle()
    assert stats.finish is None and not model._scheduler._requests
    assert not any(each.cache for each in model._scheduler.prefixes._sequences())


def test_a_new_answer_joins_between_two_slices_of_a_long_prompt(load):
    arrived, seen = threading.Event(), []

    def progress(label, done, total):
        if label == "Reading the prompt":
            arrived.wait(30)
            seen.append(short.stats.answer_tokens)

    model = load(prefill_size=16, progress=progress)
    long, short = model.generate("x" * 200, max_tokens=1), model.generate("?", max_tokens=2)

    async def main():
        first = asyncio.ensure_future(read(long))
        while not model._scheduler._requests:
            await asyncio.sleep(0.001)
        second = asyncio.ensure_future(read(short))
        await asyncio.sleep(0)
        arrived.set()
        await asyncio.gather(first, second)

    asyncio.run(main())
    assert seen[6] == 2


def test_an_error_ends_only_its_own_answer_and_leaves_the_conversation_as_it_was(load):
    model = load()
    conversation, expected = model.conversation(), "".join(model.generate("b", max_tokens=20))

    async def main():
        text = await read(conversation.send("a", max_tokens=5))
        stale = conversation.send("c")
        conversation.feed([9])
        results = await asyncio.gather(
            read(stale), read(model.generate("b", max_tokens=20)), return_exceptions=True
        )
        return text, *results

    text, error, other = asyncio.run(main())
    assert isinstance(error, edgeattn.BadInput) and other == expected
    assert [each["content"] for each in conversation.messages] == ["a", text]


def test_with_ends_an_answer_that_is_read_with_for(load):
    model = load()
    with model.generate("?") as answer:
        next(answer)
        with pytest.raises(edgeattn.BadInput, match="read it in one way"):
            asyncio.run(read(answer))
    assert not model._scheduler._requests and not list(answer)
