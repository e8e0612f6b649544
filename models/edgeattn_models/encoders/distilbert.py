"""DistilBERT: BERT with other names, and no token types."""

from edgeattn_models.layers.encoder import EncoderStack, LayerNames
from edgeattn_models.layers.mlp import read_activation
from edgeattn_models.settings import JsonObject

_NAMES = LayerNames(
    layers="transformer.layer",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)


def distilbert(config: JsonObject) -> EncoderStack:
    return EncoderStack(
        vocab=config.count("vocab_size", 30_522),
        hidden=config.count("dim", 768),
        intermediate=config.count("hidden_dim", 3072),
        layers=config.count("n_layers", 6, most=4096),
        heads=config.count("n_heads", 12),
        activation=read_activation(config, "activation", "gelu"),
        epsilon=1e-12,
        positions=config.count("max_position_embeddings", 512),
        names=_NAMES,
    )


MODEL_TYPES = {"distilbert": distilbert}
