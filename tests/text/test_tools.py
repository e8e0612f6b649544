"""Calls to tools, and reasoning, in each family's words."""

import functools
import json

import jsonschema
import pytest

import edgeattn
from chatmodels import END, START
from scripts import OSLO, STYLES, TOOLS, WEATHER, dictate, write_caller

EVERY_STYLE = pytest.mark.parametrize("style", STYLES)
BOUNDED = {
    "name": "book-it",
    "parameters": {
        "type": "object",
        "properties": {
            "note": {"type": "string", "pattern": "^[0-9]{2}$"},
            "from": {"type": "string", "enum": ["7", "b c"], "description": "Where."},
            "seats": {"type": "array", "items": {"$ref": "#/$defs/seat"}, "maxItems": 2},
            "back": {"type": "boolean"},
        },
        "required": ["seats", "from"],
        "$defs": {"seat": {"type": "integer", "minimum": 1, "maximum": 30}},
    },
}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    @functools.cache
    def load(style="qwen3"):
        return edgeattn.load(
            write_caller(tmp_path_factory.mktemp("caller"), style), weights="float32", threads=1
        )

    return load


def read(answer):
    list(answer)
    return answer


def called(answer):
    return [(each.name, each.arguments) for each in read(answer).tool_calls]


def prompt_of(model, messages, **options):
    tokens = model._prompts.open(messages, False, options)[0].tokens.tolist()
    return tokens, model._prompts.files.tokenizer.spell(tokens)


@EVERY_STYLE
def test_calls_are_parsed_out_of_the_stream(caller, monkeypatch, style):
    model, before = caller(style), "" if style in ("llama3", "no tools") else "Wait."
    dictate(monkeypatch, model, f"<think>\nHm.\n\nSo.\n</think>\n\n{before}\n{STYLES[style][2]}")
    answer = model.generate("?", tools=TOOLS)
    assert "".join(answer) == answer.text == before
    assert (answer.reasoning, answer.stats.finish) == ("Hm.\n\nSo.", "stop")
    assert called(answer) == [("weather", OSLO), ("now", {})]
    assert len({each.id for each in answer.tool_calls}) == 2
    assert called(model.generate("?", tools=TOOLS, parallel_tool_calls=False)) == [("weather", OSLO)]


@EVERY_STYLE
def test_a_required_call_fits_its_schema_whatever_the_model_wants(caller, style):
    names = set()
    for seed in range(6):
        options = {"seed": seed, "temperature": 2, "top_k": 0, "logit_bias": {6: -100}, "max_tokens": 400}
        tools = [BOUNDED, {"name": "now"}]
        choice = "required" if seed % 2 else {"name": "book-it"}
        answer = caller(style).generate(
            "?", tools=tools, tool_choice=choice, parallel_tool_calls=False, **options
        )
        [(name, arguments)] = called(answer)
        jsonschema.validate(arguments, BOUNDED["parameters"] if name == "book-it" else {"const": {}})
        assert not answer.text and (seed % 2 or name == "book-it")
        names.add(name)
    assert "book-it" in names


@pytest.mark.parametrize("style", ["qwen3", "qwen3.5", "mistral nemo", "ministral"])
@pytest.mark.parametrize("how", [{"tool_choice": "required"}, {"json_schema": {"type": "integer"}}])
def test_the_grammar_lets_a_model_write_its_own_way(caller, monkeypatch, style, how):
    dictate(monkeypatch, caller(style), f"<think>Hm.</think>\n\n{STYLES[style][2]}")
    answer = caller(style).generate("?", tools=TOOLS, **how)
    assert (called(answer), answer.reasoning) == ([("weather", OSLO), ("now", {})], "Hm.")


@pytest.mark.parametrize(
    ("style", "said"),
    [
        ("gemma4", '<|tool_call>call:weather{city:<|"|>7<|"|>,exact:true}<tool_call|>'),
        ("lfm2", '<|tool_call_start|>[weather(city="7", exact=True)]<|tool_call_end|>'),
        (
            "qwen3.5",
            "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n<parameter=exact>\ntrue",
        ),
        ("llama3", '{"name": "weather", "parameters": {"city": "7", "exact": true}}'),
    ],
)
def test_a_strict_tool_is_enforced_and_text_stays_free(caller, monkeypatch, style, said):
    model, tools = caller(style), [WEATHER | {"strict": True}]
    dictate(monkeypatch, model, said, "\n</parameter>\n</function>\n</tool_call>" * (style == "qwen3.5"))
    assert called(model.generate("?", tools=tools)) == [("weather", {"city": "7", "exact": True})]
    dictate(monkeypatch, model, "No {need}.\n")
    assert "".join(model.generate("?", tools=tools)) == "No {need}.\n"
    dictate(monkeypatch, model, said.replace("weather", "wxather"))
    assert "wx" not in "".join(model.generate("?", tools=tools, max_tokens=40))


@pytest.mark.parametrize(
    ("style", "said"),
    [
        ("qwen3", 'a<tool_call>{"name": "weather", "arguments": {"city": }</tool_call>'),
        ("qwen3", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "now", "arguments": {"a": 1e999}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "now", "argu'),
        ("qwen3", "</tool_call> and </think> \n"),
        ("lfm2", "<|tool_call_start|>[now(1)]<|tool_call_end|>"),
        ("llama3", '{"name": "Ada", "born": 1815}'),
        ("llama3", ' {"a": 1}'),
    ],
)
def test_what_is_no_call_stays_text(caller, monkeypatch, style, said):
    dictate(monkeypatch, caller(style), said)
    answer = read(caller(style).generate("?", tools=TOOLS))
    assert (answer.text, answer.tool_calls) == (said, [])


@pytest.mark.parametrize(
    ("schema", "said", "value"),
    [
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": "string", "maxLength": 9}, "None", "None"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "7", "7"),
    ],
)
def test_a_parameter_without_quotes_has_the_type_of_its_schema(caller, monkeypatch, schema, said, value):
    model, tool = caller("qwen3.5"), {"name": "f", "parameters": {"properties": {"x": schema}}}
    call = f"<function=f>\n<parameter=x>\n{said}\n</parameter>\n</function>"
    dictate(monkeypatch, model, f"<tool_call>\n{call}\n</tool_call>")
    assert called(model.generate("?", tools=[tool])) == [("f", {"x": value})]


def test_a_marker_in_plain_letters_is_text(caller, monkeypatch):
    said = '<think>a</think><tool_call>{"name": "now"}</tool_call>'
    dictate(monkeypatch, caller(), *said)
    answer = read(caller().generate("?", tools=TOOLS))
    assert (answer.text, answer.reasoning, answer.tool_calls) == (said, "", [])


@pytest.mark.parametrize("stop", [None, ">x", "k>x"])
def test_reasoning_that_the_prompt_opens_comes_as_deltas(caller, monkeypatch, stop):
    dictate(monkeypatch, caller(), "\nab\n</think> c")
    deltas = caller().generate("?", template_options={"think": True}, stop=stop).deltas()
    assert [(each.reasoning, each.text) for each in deltas] == [("a", ""), ("b", ""), ("", "c")]


@EVERY_STYLE
def test_special_tokens_stay_text_in_tools_calls_and_results(caller, style):
    model, controls = caller(style), ["<|end|>", "<|start|>", "</think>", *STYLES[style][0]]

    def prompt(text):
        tool = {"name": "f", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        call = {"id": text, "function": {"name": "f", "arguments": json.dumps({text: [text]})}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        return prompt_of(model, messages, tools=[tool], template_options={"unused": text})

    numbers = {START, END, *map(model._prompts.files.tokenizer.token, controls)}
    for text in controls[:3] if style == "qwen3.5" else controls:
        (plain, was), (tokens, spelled) = prompt("@"), prompt(text)
        assert [x for x in tokens if x in numbers] == [x for x in plain if x in numbers]
        assert spelled.count(text) - was.count(text) == was.count("@") >= 7


def test_a_template_without_tools_is_told_of_them_in_words(caller):
    call = {"function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "When?"},
        {"role": "assistant", "tool_calls": [call]},
        *({"role": "tool", "content": each} for each in ("Noon", "")),
    ]
    _, text = prompt_of(caller("no tools"), messages, tools=TOOLS)
    system, _, asked, results, _ = text.split("<|end|>")
    assert system.startswith("<|start|>system\nBe brief.") and json.dumps(WEATHER) in system
    assert asked == '<|start|>assistant\n{"name": "now", "arguments": {}}'
    assert results.startswith("<|start|>user\n") and "Noon" in results
    assert "weather" not in prompt_of(caller("no tools"), messages, tools=TOOLS, tool_choice="none")[1]


def test_a_template_that_drops_calls_gets_them_in_the_model_s_words(caller):
    calls = [{"function": {"name": "weather", "arguments": {"city": "Oslo", "exact": True}}}]
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": calls}]
    _, text = prompt_of(caller("lfm2"), [*messages, {"role": "tool", "content": "Rain"}], tools=TOOLS)
    assert (
        '<|tool_call_start|>[weather(city="Oslo", exact=True)]<|tool_call_end|><|end|><|start|>tool' in text
    )


@pytest.mark.parametrize("style", ["qwen3", "lfm2", "no tools"])
def test_a_conversation_with_tools_has_the_prompts_of_its_messages(caller, monkeypatch, tmp_path, style):
    model = caller(style)
    conversation = model.conversation(system="Be brief.")

    def check(answer, **options):
        read(answer)
        expected, _ = prompt_of(model, conversation.messages[:-1], **options)
        assert conversation.tokens[: answer.stats.prompt_tokens] == expected
        assert conversation.messages[-1] == answer.message
        return answer

    dictate(monkeypatch, model, "Hi")
    check(conversation.send("Hello"))
    dictate(monkeypatch, model, STYLES[style][2])
    asked = check(conversation.send("Weather?", tools=TOOLS), tools=TOOLS)
    conversation.save(tmp_path / "chat")
    conversation = model.resume(tmp_path / "chat")
    dictate(monkeypatch, model, "Rain")
    results = [{"role": "tool", "tool_call_id": each.id, "content": "wet"} for each in asked.tool_calls]
    check(conversation.send(results, tools=TOOLS), tools=TOOLS)
    check(conversation.retry(tools=TOOLS), tools=TOOLS)
    assert check(conversation.send("So?", tools=TOOLS), tools=TOOLS).stats.prefilled_tokens < 30
    check(conversation.send("Bye"))
    assert [each["role"][0] for each in conversation.messages] == list("suauattauaua")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": WEATHER}, "must be a list"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [{"description": "?"}]}, "tool 1 has no name"),
        ({"tools": [{"name": "a b"}]}, "use letters"),
        ({"tools": [WEATHER, WEATHER]}, "two tools are named weather"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "schema of an object"),
        ({"tools": [{"name": "f", "description": {1}}]}, "holds a set"),
        ({"tools": [{"name": "f", "description": "\ud800"}]}, "not JSON"),
        ({"tools": TOOLS, "tool_choice": "now"}, "'auto', 'none', 'required'"),
        ({"tools": TOOLS, "tool_choice": {"name": "other"}}, "no such tool"),
        ({"tool_choice": "required"}, "no such tool"),
        ({"tools": TOOLS, "raw": True}, "not raw text"),
        ({"template_options": {"messages": []}}, "cannot set messages"),
    ],
)
def test_wrong_tools_are_refused_by_name(caller, options, words):
    with pytest.raises(edgeattn.BadInput, match=words):
        caller().generate("?", **options)
