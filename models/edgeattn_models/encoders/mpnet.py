"""MPNet: RoBERTa with no token types, and a learned bias for the distance between a query and a key."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from edgeattn_models.encoders.bert import bert
from edgeattn_models.layers.encoder import EncoderStack, LayerNames
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Tensor, of_array

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder

_NAMES = LayerNames(
    query="attention.attn.q",
    key="attention.attn.k",
    value="attention.attn.v",
    output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
# Each direction has 16 buckets, whatever the config says. These are the distances at which they begin:
# one by one up to 8, and then two for each doubling.
_BUCKET_STARTS = (*range(8), 8, 12, 16, 23, 32, 46, 64, 91)


@dataclass(frozen=True)
class BucketBias:
    buckets: int
    """The rows of the checkpoint's table."""

    def table(self, model: ModelBuilder, heads: int, context: int) -> Tensor:
        learned = model.checkpoint.tensor("encoder.relative_attention_bias.weight", self.buckets, heads)
        distances = np.arange(1 - context, context)
        buckets = np.searchsorted(_BUCKET_STARTS, abs(distances), side="right") - 1
        buckets += len(_BUCKET_STARTS) * (distances > 0)
        return of_array(learned.name, np.concatenate([*learned.rows()])[buckets])


def mpnet(config: JsonObject) -> EncoderStack:
    bias = BucketBias(config.count("relative_attention_num_buckets", 32, least=2 * len(_BUCKET_STARTS)))
    return replace(bert(config, 30_527), first_position=2, token_types=0, relative_bias=bias, names=_NAMES)


MODEL_TYPES = {"mpnet": mpnet}
