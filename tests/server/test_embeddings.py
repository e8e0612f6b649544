import numpy as np
import openai
import pytest

import edgeattn
from embedders import write_embedder
from serving import HELLO, serving

TEXTS = [f"text {'ab ' * (number * 7 % 40)}" for number in range(70)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with edgeattn.load_embedder(write_embedder(tmp_path_factory.mktemp("embedder")), threads=1) as embedder:
        yield embedder


@pytest.fixture(scope="module")
def served(embedder):
    with serving({"maker/vectors": embedder}) as served:
        yield served


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
@pytest.mark.parametrize("texts", ["one", TEXTS], ids=["string", "list"])
def test_vectors_come_in_the_order_of_their_texts(served, embedder, texts, encoding):
    # The client asks for base64 by itself, which its own type does not allow.
    client = openai.OpenAI(**served.options | {"_strict_response_validation": bool(encoding)})
    reply = client.embeddings.create(model="vectors", input=texts, **encoding)
    texts = [texts] if isinstance(texts, str) else texts
    assert [each.index for each in reply.data] == list(range(len(texts)))
    np.testing.assert_allclose([each.embedding for each in reply.data], embedder.embed(texts), atol=1e-5)
    assert (reply.model, reply.usage.total_tokens) == ("maker/vectors", embedder.count_tokens(texts))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"input": ["a", "a " * 500]}, "text 2"),
        ({"input": []}, "input must be"),
        ({"input": [[1, 2]]}, "token ids"),
        ({"input": ["a"] * 2049}, "limit is 2048"),
        ({"dimensions": 3}, "dimensions"),
        ({"encoding_format": "hex"}, "encoding_format"),
        ({"stream": True}, "stream is not supported"),
    ],
)
def test_a_bad_parameter_is_named(served, change, words):
    status, content = served.ask("/v1/embeddings", {"model": "vectors", "input": "a"} | change)
    assert status == 400 and words in content["error"]["message"]


def test_a_long_text_is_cut_on_request(served, embedder):
    _, content = served.ask("/v1/embeddings", {"model": "vectors", "input": "a " * 500, "truncate": True})
    assert content["usage"]["prompt_tokens"] == embedder.context_length


def test_an_embedder_does_not_chat(served):
    status, content = served.ask(body={"model": "vectors", "messages": HELLO})
    assert status == 400 and "/v1/embeddings" in content["error"]["message"]
