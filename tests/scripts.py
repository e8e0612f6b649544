"""A tiny chat model in each family's style of tools and reasoning, and a way to dictate what it says."""

import json

import numpy as np

from chatmodels import SPECIAL, tokenizer_definition
from checkpoints import write_checkpoint
from edgeattn.text.sampling import Sampler

WEATHER = {
    "name": "weather",
    "description": "The forecast.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "exact": {"type": "boolean"},
            "near": {"type": "object"},
        },
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}, {"name": "now"}]
OSLO = {"city": "Os'l\"o é", "days": 2, "exact": True, "near": {"a": [1.5, None, "x"]}}

_JSON = json.dumps(OSLO, ensure_ascii=False)
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
STYLES = {
    # Its added tokens, what gives its template away, and the calls weather(**OSLO) and now() in its words.
    "qwen3": (
        _TAGS,
        "<tool_call> <tool_response></tool_response>",
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "qwen3.5": (
        _TAGS,
        "<tool_call><function=",
        "<tool_call>\n<function=weather>\n<parameter=city>\nOs'l\"o é\n</parameter>\n<parameter=days>\n2\n"
        '</parameter>\n<parameter=exact>\nTrue\n</parameter>\n<parameter=near>\n{"a": [1.5, null, "x"]}\n'
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "llama3": (
        ["<|python_tag|>", "<|eom_id|>"],
        "ipython",
        f'<|python_tag|>{{"name": "weather", "parameters": {_JSON}}}; {{"name": "now", "parameters": {{}}}}'
        "<|eom_id|>",
    ),
    "gemma4": (
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"],
        "<|tool_call>",
        '<|tool_call>call:weather{city:<|"|>Os\'l"o é<|"|>,days:2,exact:true,near:{a:[1.5,null,<|"|>x<|"|>]}}'
        "<tool_call|><|tool_call>call:now{}<tool_call|><|tool_response>",
    ),
    "lfm2": (
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        "List of tools",
        "<|tool_call_start|>[weather(city='Os\\'l\"o é', days=2, exact=True, near={'a': [1.5, None, \"x\"]}),"
        " now()]<|tool_call_end|>",
    ),
    "mistral nemo": (
        ["[TOOL_CALLS]"],
        "[TOOL_CALLS]",
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]',
    ),
    "ministral": (
        ["[TOOL_CALLS]", "[ARGS]"],
        "[TOOL_CALLS][ARGS]",
        f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "no tools": ([], "", f'{{"name": "weather", "arguments": {_JSON}}}\n{{"name": "now"}}'),
}

_TURN = "<|start|>{{ m.role }}\n{{ m.content }}"
_CALLS = "{% for call in m.tool_calls or [] %}{{ call.id }}{{ call.function | tojson }}{% endfor %}"
_TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_OPENING = "{% if add_generation_prompt %}<|start|>assistant\n{{ '<think>' if think }}{% endif %}"


def write_caller(folder, style="qwen3"):
    """Left alone, it writes noise. With the option `think`, its prompt opens the reasoning."""
    tokens, sign, _ = STYLES[style]
    definition = tokenizer_definition("byte level")
    vocab, added = definition["model"]["vocab"], definition["added_tokens"]
    for number, text in enumerate(tokens, len(vocab)):
        added.append(added[0] | {"id": number, "content": text, "special": text not in _TAGS})
    write_checkpoint(folder, vocab_size=len(vocab) + len(tokens) + 3, max_position_embeddings=2048)
    turn = _TURN + _CALLS * (style not in ("lfm2", "no tools"))
    turns = "{% for m in messages %}" + turn + "<|end|>{% endfor %}"
    template = f"{{# {sign} #}}{_TOOLS * bool(sign)}{turns}{_OPENING}"
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": SPECIAL[2], "chat_template": template})
    )
    return folder


def dictate(monkeypatch, model, *parts):
    """From now on each answer wants to be these texts and lists of tokens, and then to end."""
    encode = model._prompts.files.tokenizer.encode
    script = [
        token for each in (*parts, "<|end|>") for token in (encode(each) if isinstance(each, str) else each)
    ]

    def call(sampler, logits):
        sampler.step = step = getattr(sampler, "step", -1) + 1
        logits = np.array(logits)
        logits[script[min(step, len(script) - 1)]] = 1000
        return _CALL(sampler, logits)

    monkeypatch.setattr(Sampler, "__call__", call)


_CALL = Sampler.__call__
