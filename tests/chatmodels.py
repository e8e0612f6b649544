"""Tiny tokenizers of the three common kinds, chat templates in the common styles, and a tiny chat model."""

import json

from safetensors.numpy import load_file, save_file

from checkpoints import write_checkpoint

SPECIAL = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
MARKERS = ["<|user|>", "<think>", "</think>"]  # added, but not special
START, END, USER = 3, 4, 5

TEMPLATES = {
    "plain": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    "trimming": (
        "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'assistant' %}\n"
        "{{ ' ' + m.content.strip() + ' ' + eos_token }}{% else %}"
        "[{{ m.content | trim }}]{% endif %}{% endfor %}"
    ),
    "built from parts": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
        "{% endgeneration %}{% elif m.role == 'system' %}{{ m.content }}{% else %}"
        "{{ '<|' + m.role + '|>' + m.content }}<|start|>{% endif %}{% endfor %}"
    ),
    "forgetful": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{{ m.content.split('</think>')[-1][2:] }}{% else %}{{ m.content }}{% endif %}<|end|>\n"
        "{% endfor %}<|start|>assistant\n"
    ),
}


def _bytes_as_letters():
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [*map(chr, shown), *(chr(256 + index) for index in range(256 - len(shown)))]


def _bpe(pieces, merges, **settings):
    pieces = dict.fromkeys([*SPECIAL, *MARKERS, *pieces, *("".join(pair) for pair in merges)])
    vocab = {piece: number for number, piece in enumerate(pieces)}
    return {"type": "BPE", "vocab": vocab, "merges": merges, **settings}


def tokenizer_definition(kind):
    merges = [["t", "h"], ["th", "e"], ["e", "r"], ["i", "n"], ["a", "n"]]
    letters = ["▁", "\n", *map(chr, range(33, 127))]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    if kind == "byte level":
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
        parts = {"model": _bpe(_bytes_as_letters(), merges), "pre_tokenizer": level, "decoder": level}
    elif kind == "byte fallback":
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters]
        merges += [["▁", "the"], ["<", "s"], ["<s", ">"]]  # so that <s> can be spelled
        decoders = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]
        parts = {
            "model": _bpe(pieces, merges, byte_fallback=True, unk_token="<unk>"),
            "pre_tokenizer": metaspace,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
    else:
        vocab = [[piece, 0.0] for piece in SPECIAL + MARKERS] + [
            [piece, -5.0] for piece in [*letters, "▁the"]
        ]
        parts = {
            "model": {"type": "Unigram", "unk_id": 0, "vocab": vocab},
            "normalizer": {"type": "NFKC"},
            "pre_tokenizer": metaspace,
            "decoder": metaspace,
        }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": text, "special": text in SPECIAL, **flags}
        for number, text in enumerate(SPECIAL + MARKERS)
    ]
    first, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    framing = {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [first, text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }
    return {"version": "1.0", "added_tokens": added, "post_processor": framing, **parts}


def write_text_files(folder, kind="byte level", template="plain"):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATES.get(template, template)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_definition(kind)))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_chat_model(folder, family="llama", *, template="plain", **settings):
    """Its answers are noise, with broken and control characters in it, and hardly ever end by themselves."""
    size = len(tokenizer_definition("byte level")["model"]["vocab"])
    write_checkpoint(folder, family, **({"vocab_size": size} | settings))
    tensors = load_file(folder / "model.safetensors")
    tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])[: len(SPECIAL)] = 0
    save_file(tensors, folder / "model.safetensors")
    return write_text_files(folder, template=template)
