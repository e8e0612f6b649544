"""The encoders that are converted for embeddings. A file has a family, and lists it in MODEL_TYPES."""

from contextlib import suppress
from pathlib import Path

from edgeattn.errors import BadInput, Unsupported
from edgeattn_models.encoders import bert, distilbert, mpnet
from edgeattn_models.formats import read_json
from edgeattn_models.layers.encoder import EncoderStack
from edgeattn_models.refusals import refuse_fields
from edgeattn_models.settings import JsonObject

MODEL_TYPES = bert.MODEL_TYPES | distilbert.MODEL_TYPES | mpnet.MODEL_TYPES
_EXPORT = "export it to ONNX for feature extraction, with no past, and name that file"
# The values that the converted graph obeys, besides null.
_ASSUMED = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}


def read_encoder(folder: Path) -> EncoderStack:
    path = folder / "config.json"
    config = JsonObject(read_json(path), path)
    name = config.values.get("model_type")
    if not isinstance(name, str) or name not in MODEL_TYPES:
        raise Unsupported(
            f"{path} has the architecture {name!r:.60}, and for embeddings edgeattn converts "
            f"{', '.join(MODEL_TYPES)}: if it is an embedding model, {_EXPORT}"
        )
    refuse_fields(config.values, path, ("is_causal", "use_bidirectional_attention"))
    for key, assumed in _ASSUMED.items():
        if config.values.get(key) not in (None, assumed):
            found = f"{key} = {config.values[key]!r:.60}"
            raise Unsupported(f"{path} has {found}, which edgeattn does not convert: {_EXPORT}")
    if "AutoModel" in config.section("auto_map").values:
        raise Unsupported(f"{path} has auto_map, and a model's own code never runs: {_EXPORT}")
    encoder = MODEL_TYPES[name](config)
    if encoder.hidden % encoder.heads or encoder.context < 1:
        raise BadInput(f"{path} has sizes that do not fit together: download it again")
    return encoder


def context_of(config: JsonObject) -> int | None:
    """The tokens that a checkpoint or its export has positions for, if its config tells."""
    name, positions = config.values.get("model_type"), config.optional("max_position_embeddings")
    if positions and isinstance(name, str) and name in MODEL_TYPES:
        with suppress(Unsupported):  # an export may have any activation
            return MODEL_TYPES[name](config).context
    return int(positions) if positions else None
