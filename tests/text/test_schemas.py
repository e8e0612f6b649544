"""Answers that are held to a JSON schema."""

import json
import sys

import jsonschema
import pytest

import edgeattn
from chatmodels import write_parrot
from scripts import dictate, write_caller

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é", None]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with edgeattn.load(
        write_caller(tmp_path_factory.mktemp("caller")), weights="float32", threads=1
    ) as model:
        yield model


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize("seed", range(8))
def test_noise_becomes_json_in_the_schema(model, seed):
    options = {"temperature": seed % 4, "seed": seed, "raw": seed > 5, "logit_bias": {6: -100}}
    answer = model.generate("?", json_schema=SCHEMA, max_tokens=400, **options)
    jsonschema.validate(json.loads("".join(answer)), SCHEMA)
    assert answer.stats.finish == "stop"


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_free_and_the_model_keeps_its_own_layout(model, monkeypatch, opened):
    text = '{\n  "name": "Ada",\n  "age": 36\n}'
    dictate(monkeypatch, model, "<think>" * (not opened), f"No JSON.</think>\n\n{text}")
    answer = model.generate("?", json_schema=SCHEMA, template_options={"think": opened})
    assert ("".join(answer), answer.reasoning) == (text, "No JSON.")


def test_an_answer_cannot_end_early_or_take_a_token_without_text(model, monkeypatch):
    unused = model._scheduler.failover.decoder.vocab_size - 1
    dictate(monkeypatch, model, '{"name": "', [unused], "<|end|>")
    answer = model.generate("?", json_schema=SCHEMA, max_tokens=400)
    jsonschema.validate(json.loads("".join(answer)), SCHEMA)
    assert unused not in answer.tokens


@pytest.mark.parametrize("text", ["<|end|>", "<|start|>", "<think>", "<tool_call>"])
def test_a_schema_may_spell_a_control_token(model, text):
    answer = model.generate("?", json_schema={"const": [text]}, logit_bias={6: -100})
    assert json.loads("".join(answer)) == [text]


def test_a_continued_message_is_the_start_of_the_json(model):
    def messages(begun):
        return [{"role": "user", "content": "?"}, {"role": "assistant", "content": begun}]

    rest = "".join(model.generate(messages('{"name": "A'), json_schema=SCHEMA, max_tokens=400))
    jsonschema.validate(json.loads('{"name": "A' + rest), SCHEMA)
    with pytest.raises(edgeattn.BadInput, match="no start of what json_schema asks for"):
        model.generate(messages("Well,"), json_schema=SCHEMA)


def test_a_tokenizer_with_byte_fallback_works(load, tmp_path):
    model = load(write_parrot(tmp_path, ["a"], "byte fallback"))
    assert json.loads("".join(model.generate("?", json_schema={"const": ["é 1"]}))) == ["é 1"]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "integer", "minimum": 3, "maximum": 1}, r"minimum \(3\) is greater"),
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "string", "pattern": "(?=a)b"}, r"pattern \(\?=a\)b: look-around"),
        (nested(64), "deeper than the limit of 64"),
        ({"enum": ["a" * 2**20]}, "limit of 1 MiB"),
        ("object", "must be a dict"),
    ],
    ids=range(8),
)
def test_an_impossible_schema_is_refused_before_any_work(model, schema, words):
    with pytest.raises(edgeattn.BadInput, match=words):
        model.generate("?", json_schema=schema)


def test_a_schema_that_leads_nowhere_is_an_error_and_no_empty_answer(model):
    with pytest.raises(edgeattn.BadInput, match=r"json_schema cannot be enforced \(no text fits it"):
        list(model.generate("?", json_schema={"$ref": "#"}, logit_bias={6: -100}))


def test_without_llguidance_only_schemas_are_refused(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(edgeattn.Unsupported, match="pip install 'llguidance"):
        model.generate("?", json_schema=SCHEMA)
    answer = model.generate("?", tools=[{"name": "now"}], max_tokens=2)
    list(answer)
    assert len(answer.tokens) == 2
