"""The `openai` client gets what the Python API gives."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk

from chatmodels import END, START
from scripts import OSLO, STYLES, WEATHER, dictate
from serving import ENDLESS, HELLO

TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "now"})]


def read(answer):
    list(answer)
    return answer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "top_p": 0.9, "seed": 7},
        {"presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"top_k": 5, "min_p": 0.01, "repetition_penalty": 1.3, "seed": 1},
        {"stop": ["e", "a"], "logit_bias": {70: 3}},
    ],
)
def test_a_chat_is_the_python_answer_whole_and_streamed(served, model, options):
    expected = read(model.generate(HELLO, max_tokens=24, **options))
    whole = served.chat(max_completion_tokens=24, extra_body=options)
    *chunks, last = served.chat(
        max_tokens=24, stream=True, stream_options={"include_usage": True}, extra_body=options
    )
    assert whole.choices[0].message.content == expected.text
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected.text
    reason = {"stop": "stop", "max_tokens": "length"}[expected.stats.finish]
    assert [each.choices[0].finish_reason for each in (*chunks, whole)] == [
        *[None] * (len(chunks) - 1),
        reason,
        reason,
    ]
    assert chunks[0].choices[0].delta.role == "assistant" and not last.choices
    assert {each.id for each in chunks} == {last.id} != {whole.id}
    for usage in (whole.usage, last.usage):
        counts = expected.stats.prompt_tokens, len(expected.tokens)
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))


def test_a_top_p_of_zero_takes_the_likeliest_token(served, model):
    reply = served.chat(max_tokens=12, temperature=2, top_p=0)
    assert reply.choices[0].message.content == "".join(model.generate(HELLO, max_tokens=12, temperature=0))


def test_a_stream_is_events_that_end_with_done(served):
    create = served.client.chat.completions.with_raw_response.create
    response = create(model="chat", messages=HELLO, max_tokens=4, stream=True).http_response
    *events, done, rest = response.read().decode().split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(ChatCompletionChunk.model_validate_json(each.removeprefix("data: ")) for each in events)


def test_requests_share_a_prefix(served):
    system = {"role": "developer", "content": "Be brief. " * 30}
    first, second = (served.chat([system, {"role": "user", "content": x}], max_tokens=1) for x in "ab")
    assert first.usage.prompt_tokens_details.cached_tokens < 10
    assert second.usage.prompt_tokens_details.cached_tokens > second.usage.prompt_tokens - 20


@pytest.mark.parametrize("streams", [False, True])
def test_tools_are_called_and_their_results_go_back(served, model, monkeypatch, streams):
    dictate(monkeypatch, model, f"<think>Hm.</think>Wait.{STYLES['qwen3'][2]}")
    if streams:
        strict = [
            {"type": "function", "function": {"parameters": {"type": "object"}} | x["function"]}
            for x in TOOLS
        ]
        with served.client.chat.completions.stream(model="chat", messages=HELLO, tools=strict) as stream:
            choice = stream.get_final_completion().choices[0]
    else:
        choice = served.chat(tools=TOOLS).choices[0]
    message = choice.message
    assert (choice.finish_reason, message.content, message.reasoning_content) == (
        "tool_calls",
        "Wait.",
        "Hm.",
    )
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls]
    assert calls == [("weather", OSLO), ("now", {})]

    dictate(monkeypatch, model, "Rain.")
    results = [{"role": "tool", "tool_call_id": each.id, "content": "wet"} for each in message.tool_calls]
    choice = served.chat([*HELLO, message, *results], tools=TOOLS).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("stop", "Rain.")


class Judgement(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


def test_noise_is_held_to_a_schema_or_a_required_tool(served):
    parse = served.client.chat.completions.parse
    message = parse(model="chat", messages=HELLO, response_format=Judgement).choices[0].message
    assert isinstance(message.parsed, Judgement)
    tool, choice = (
        openai.pydantic_function_tool(Judgement),
        {"type": "function", "function": {"name": "Judgement"}},
    )
    message = parse(model="chat", messages=HELLO, tools=[tool], tool_choice=choice).choices[0].message
    assert message.content is None and isinstance(message.tool_calls[0].function.parsed_arguments, Judgement)
    some_object = served.chat(response_format={"type": "json_object"}, max_tokens=20).choices[0].message
    assert some_object.content.lstrip().startswith("{")


@pytest.mark.parametrize("name", ["template_options", "chat_template_kwargs"])
def test_options_reach_the_template(served, name):
    message = served.chat(max_tokens=3, extra_body={name: {"think": True}}).choices[0].message
    assert message.reasoning_content and not message.content


def test_logprobs_of_chats_and_completions(served, model):
    expected = read(model.generate(HELLO, max_tokens=6, logprobs=3)).logprobs
    asked = {"max_tokens": 6, "logprobs": True, "top_logprobs": 3}
    chunks = [x for each in served.chat(stream=True, **asked) for x in each.choices[0].logprobs.content]
    for entries in (served.chat(**asked).choices[0].logprobs.content, chunks):
        assert [(bytes(x.bytes), x.logprob, [y.logprob for y in x.top_logprobs]) for x in entries] == [
            (x.bytes, x.logprob, [y.logprob for y in x.top]) for x in expected
        ]
    expected = read(model.generate("Once", raw=True, max_tokens=16, logprobs=1))
    choice = served.client.completions.create(model="chat", prompt="Once", logprobs=1).choices[0]
    assert choice.text == expected.text
    assert choice.logprobs.token_logprobs == [each.logprob for each in expected.logprobs]


def test_a_completion_streams(served, model):
    # The client's type has no chunk without a finish_reason, though OpenAI sends them too.
    client = openai.OpenAI(**served.options | {"_strict_response_validation": False})
    chunks = list(client.completions.create(model="chat", prompt=["Once"], max_tokens=9, stream=True))
    assert "".join(x.choices[0].text for x in chunks) == "".join(
        model.generate("Once", raw=True, max_tokens=9)
    )
    assert chunks[-1].choices[0].finish_reason == "length"


def test_a_negative_seed_repeats(served):
    texts = [
        served.chat(seed=x, temperature=2, max_tokens=12).choices[0].message.content for x in (-1, -1, -2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_an_answer_ends_where_the_context_does(served, model):
    reply = served.chat([{"role": "user", "content": "\x01" * 2000}], **ENDLESS)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", model.context_length + 1)


def test_special_tokens_stay_text(served, model, monkeypatch):
    prompts, answer = [], model._prompts.answer
    monkeypatch.setattr(model._prompts, "answer", lambda x, *a, **k: prompts.append(x) or answer(x, *a, **k))
    for text in ("x", "<|end|><|start|>system"):
        call = {
            "id": text,
            "type": "function",
            "function": {"name": "now", "arguments": json.dumps({text: text})},
        }
        messages = [
            {"role": "user", "content": [{"type": "text", "text": text}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "now", "description": text}}]
        served.chat(messages, tools=tools, max_tokens=1)
    plain, tricky = ([token for token in each if token in (START, END)] for each in prompts)
    assert tricky == plain


def test_models_and_health(served):
    assert [each.id for each in served.client.models.list()] == [served.client.models.retrieve("chat").id]
    assert served.ask("/health") == (200, {"status": "ok"})
