"""Several clients at once, and those that go away."""

import asyncio

import openai
import pytest

import edgeattn
from serving import ENDLESS, serving, until

PROMPTS = [f"Tell me about {number}. " * (1 + number) for number in range(8)]
BIASES = {int(token): bias for token, bias in ENDLESS["logit_bias"].items()}


def ask_together(served, tokens):
    async def one(client, number):
        messages = [{"role": "user", "content": PROMPTS[number]}]
        chunks = await client.chat.completions.create(
            model="chat",
            messages=messages,
            max_tokens=tokens,
            temperature=1,
            seed=number,
            stream=True,
            **ENDLESS,
        )
        return "".join([each.choices[0].delta.content or "" async for each in chunks])

    async def everyone():
        async with openai.AsyncOpenAI(**served.options) as client:
            return await asyncio.gather(*(one(client, number) for number in range(len(PROMPTS))))

    return asyncio.run(everyone())


def alone(model, tokens):
    options = {"max_tokens": tokens, "temperature": 1, "logit_bias": BIASES}
    return ["".join(model.generate(each, seed=number, **options)) for number, each in enumerate(PROMPTS)]


def test_clients_share_steps_and_get_what_they_would_alone(served, model, request):
    expected = alone(model, 100)
    steps = request.getfixturevalue("steps")
    assert ask_together(served, 100) == expected
    assert max(steps) > 1


def test_under_a_budget_requests_wait(model, folder):
    budget = 2 * model._scheduler.failover.decoder.manager.nbytes_for(400)
    with edgeattn.load(folder, threads=1, budget=budget) as tight, serving({"chat": tight}) as served:
        assert ask_together(served, 150) == alone(model, 150)
        whole_budget = served.chat(**ENDLESS)
        assert whole_budget.choices[0].finish_reason == "length"
        assert 300 < whole_budget.usage.total_tokens < model.context_length


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_is_cancelled_and_its_pages_are_freed(served, model, steps, stream):
    model.trim()
    with served.begin(ENDLESS | {"stream": stream}):
        until(lambda: len(steps) > 2)
        assert model.cache_nbytes
    until(lambda: not model._scheduler._requests)
    assert len(steps) < 300
    model.trim()
    assert model.cache_nbytes == 0


def test_shutting_down_tells_the_clients(model, steps):
    with serving({"chat": model}) as served:
        chunks = served.chat(stream=True, **ENDLESS)
        served.server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
    assert not model._scheduler._requests
