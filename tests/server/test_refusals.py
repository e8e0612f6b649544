"""A bad request gets a 4xx that names its cause, and a stranger gets nothing."""

import http.client
import logging
import sys
from contextlib import ExitStack

import openai
import pytest

from edgeattn.server import gate
from edgeattn.text.answer import Answer
from serving import ENDLESS, HELLO, serving, until

GOOD = {"model": "chat", "messages": HELLO, "max_tokens": 1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def schema(inner):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": inner}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "gpt-4"}, 404, "choose from chat"),
        ({"model": None}, 400, "model is missing"),
        ({"model": ["chat"]}, 400, "model must be a string"),
        ({"messages": "Hello"}, 400, "messages must be an array"),
        ({"messages": []}, 400, "empty"),
        ({"messages": [3]}, 400, "message 1 needs one of the roles"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, 400, "roles"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "images are not supported"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        ({"messages": [{"role": "user", "content": "\x01" * 3000}]}, 400, "context of 2048"),
        ({"messages": [{"role": "system", "content": "\x01" * 99_000}, *HELLO]}, 400, "over 32"),
        ({"messages": HELLO * 10_001}, 400, "limit is 10000"),
        ({"n": 2}, 400, "n other than 1"),
        ({"audio": {"voice": "alloy"}}, 400, "audio is not supported"),
        ({"functions": []}, 400, "use tools"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"temperature": 10**400}, 400, "temperature"),
        ({"max_completion_tokens": 0}, 400, "max_completion_tokens"),
        ({"top_logprobs": 3}, 400, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"logit_bias": {"cat": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"999999": 1}}, 400, "logit_bias"),
        ({"stop": ["x"] * 65}, 400, "limit is 64"),
        ({"stop": {"a": 1}}, 400, "stop"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, 400, "only functions"),
        ({"response_format": {"type": "xml"}}, 400, "response_format"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), 400, "cannot be enforced"),
        (schema(nested(70)), 400, "limit of 64 levels"),
    ],
)
def test_a_bad_parameter_is_named(served, change, status, words, stream):
    got, content = served.ask(body=GOOD | {"stream": stream} | change)
    assert got == status and words in content["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/chat/completions", '{"model": ', 400, "not valid JSON"),
        ("/v1/chat/completions", b"\xff\x00\x01", 400, "not valid JSON"),
        pytest.param("/v1/chat/completions", "[" * 100_000, 400, "not valid JSON", id="deep"),
        ("/v1/chat/completions", "[]", 400, "JSON object"),
        ("/v1/chat/completions", None, 405, "method not allowed"),
        ("/v1/images/generations", "{}", 404, "/v1/images/generations"),
        ("/v1/models/other", None, 404, "not served"),
        ("/v1/completions", {"model": "chat", "prompt": [1, 2]}, 400, "token ids"),
        ("/v1/completions", {"model": "chat", "prompt": ["a", "b"]}, 400, "list of prompts"),
        ("/v1/completions", {"model": "chat", "prompt": "a", "echo": True}, 400, "echo"),
        ("/v1/embeddings", {"model": "chat", "input": "a"}, 400, "writes text"),
    ],
)
def test_a_bad_request_is_named(served, path, body, status, words):
    got, content = served.ask(path, body)
    assert got == status and words in content["error"]["message"]


def test_what_changes_nothing_is_accepted(served):
    assert served.ask(body=GOOD | {"n": 1, "user": "me", "store": False, "audio": None})[0] == 200


def test_a_request_cannot_name_a_folder(served, folder):
    assert served.ask(body=GOOD | {"model": str(folder)})[0] == 404


def test_clients_can_tell_a_full_context(served):
    with pytest.raises(openai.BadRequestError) as caught:
        served.chat([{"role": "user", "content": "\x01" * 3000}])
    assert caught.value.code == "context_length_exceeded"


def test_without_llguidance_only_schemas_are_refused(served, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    status, content = served.ask(body=GOOD | schema({"type": "object"}))
    assert status == 400 and "pip install" in content["error"]["message"]
    assert served.ask(body=GOOD)[0] == 200


@pytest.mark.parametrize("path", ["/health", "/v1/models"])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost", "Origin": "http://localhost"}, 200),
        ({"Host": "example.com"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Host": "example.com", "Origin": "http://example.com"}, 403),
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_web_pages_and_foreign_hosts_are_refused(served, path, headers, status):
    assert served.ask(path, headers=headers)[0] == status


def test_a_key_guards_all_but_health(model):
    with serving({"chat": model}, key="sesame") as served:
        for given in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer \xe9"}):
            assert served.ask(body=GOOD, headers=given)[0] == served.ask("/v1/models", None, given)[0] == 401
        assert served.ask("/health")[0] == 200
        assert served.chat(max_tokens=1).usage.completion_tokens == 1


def test_a_large_body_is_refused_before_it_comes(served):
    assert served.ask(body=b"", headers={"Content-Length": str(gate.MAX_BODY_BYTES + 1)})[0] == 413
    assert served.ask(body=iter([b" " * 2**20] * 9))[0] == 413


def test_a_body_that_never_ends_is_refused(served, monkeypatch):
    monkeypatch.setattr(gate, "MAX_BODY_SECONDS", 0.05)
    with served.begin({}, missing=1) as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.status == 408


def test_a_full_queue_is_refused_until_there_is_room(served, monkeypatch):
    monkeypatch.setattr(gate, "MAX_REQUESTS", 3)
    with ExitStack() as stack:
        for _ in range(4):  # one may find the place taken by the request below
            stack.enter_context(served.begin({}, missing=1))
        until(lambda: served.ask(body=GOOD)[0] == 429)
        assert served.ask("/health")[0] == 200
    until(lambda: served.ask(body=GOOD)[0] == 200)


def test_a_fault_in_mid_stream_reaches_the_client_and_logs_no_prompt(served, monkeypatch, caplog):
    add = Answer.add

    def failing(answer, logits):
        if answer.stats.answer_tokens == 5:
            raise KeyError(HELLO[0]["content"])
        return add(answer, logits)

    monkeypatch.setattr(Answer, "add", failing)
    chunks = served.chat(stream=True, **ENDLESS)
    with pytest.raises(openai.APIError, match="KeyError"):
        list(chunks)
    logged = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert len(logged) == 1 and "KeyError" in logged[0] and "Hello" not in logged[0]
    assert served.ask(body=GOOD)[0] == 200
