"""Tiny random embedding models, laid out as sentence-transformers saves them, and written without torch."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from edgeattn_models.builder import ModelBuilder
from edgeattn_models.encoders import read_encoder
from edgeattn_models.tensor import of_array

HIDDEN, POSITIONS = 48, 160
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
_LETTERS = string.ascii_letters + string.digits
PIECES = [*SPECIAL, *_LETTERS, *string.punctuation, *(f"##{each}" for each in _LETTERS)]
SIZES = {"vocab_size": len(PIECES), "max_position_embeddings": POSITIONS, "pad_token_id": 1}
_BERT = {"hidden_size": HIDDEN, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
_DISTILBERT = {"dim": HIDDEN, "hidden_dim": 80, "n_layers": 2, "n_heads": 3}


def sizes(family):
    return SIZES | (_DISTILBERT if family == "distilbert" else _BERT)


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def write_tokenizer(folder):
    """A token for each letter."""
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_modules(folder, pooling=None, after=("Normalize",)):
    kinds = ["Transformer", "Pooling", *after]
    entries = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", entries)
    write_json(folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})


def write_embedder(folder, family="bert", **settings):
    write_json(folder / "config.json", {"model_type": family} | sizes(family) | settings)
    checkpoint = _MadeUpTensors()
    read_encoder(folder).build(ModelBuilder(checkpoint, "float32", balances=False, decodes=False))
    save_file(checkpoint.tensors, folder / "model.safetensors")
    write_tokenizer(folder)
    write_modules(folder)
    return folder


class _MadeUpTensors:
    def __init__(self):
        self._rng, self.tensors = np.random.default_rng(0), {}

    def __contains__(self, name):
        return False

    def tensor(self, name, *shape):
        mean = name.lower().endswith("norm.weight")
        spread = 1 if "word" in name else shape[-1] ** -0.5
        self.tensors[name] = self._rng.normal(mean, spread, shape).astype(np.float32)
        return of_array(name, self.tensors[name])
