"""BERT, as in MiniLM, BGE and E5, and RoBERTa, whose positions start after the padding token's number."""

from collections.abc import Callable
from dataclasses import replace

from edgeattn_models.layers.encoder import EncoderStack
from edgeattn_models.layers.mlp import read_activation
from edgeattn_models.settings import JsonObject


def bert(config: JsonObject, vocab: int = 30_522) -> EncoderStack:
    return EncoderStack(
        vocab=config.count("vocab_size", vocab),
        hidden=config.count("hidden_size", 768),
        intermediate=config.count("intermediate_size", 3072),
        layers=config.count("num_hidden_layers", 12, most=4096),
        heads=config.count("num_attention_heads", 12),
        activation=read_activation(config, "hidden_act", "gelu"),
        epsilon=config.number("layer_norm_eps", 1e-12),
        positions=config.count("max_position_embeddings", 512),
        token_types=config.count("type_vocab_size", 2),
    )


def roberta(config: JsonObject, vocab: int = 30_522) -> EncoderStack:
    return replace(bert(config, vocab), first_position=config.count("pad_token_id", 1, least=0) + 1)


MODEL_TYPES: dict[str, Callable[[JsonObject], EncoderStack]] = {
    "bert": bert,
    "roberta": lambda config: roberta(config, vocab=50_265),
    "xlm-roberta": roberta,
    "camembert": roberta,
}
