"""Grouped-query attention over a cache of keys and values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from edgeattn.errors import BadInput
from edgeattn_models.balance import Balanced
from edgeattn_models.layers.norm import RMSNorm
from edgeattn_models.rope import RopeConfig, read_rope
from edgeattn_models.rope_parameters import FULL, SLIDING
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import ZERO, Projection, stack

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder


@dataclass(frozen=True)
class SelfAttention:
    """`build` is a few steps, and a family may replace any of them in a subclass."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeConfig | None
    window: int | None = None
    softcap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    q_norm: RMSNorm | None = None
    k_norm: RMSNorm | None = None
    v_norm: RMSNorm | None = None
    output: str = "o_proj"

    @classmethod
    def read(
        cls, config: JsonObject, kind: str = FULL, *, partial: bool = False, **fields: Any
    ) -> SelfAttention:
        """`kind` is the layer's type, and `fields` are those that the family sets itself.

        With `partial`, RoPE turns only the share of each head that `partial_rotary_factor` gives.
        """
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        head_dim = config.count("head_dim", hidden // heads, most=4096)
        if heads % kv_heads or head_dim % 2:
            raise BadInput(
                f"{config.path} gives {heads} heads over {kv_heads} key heads of size {head_dim}: "
                "the heads must divide evenly and the size must be even"
            )
        usual: dict[str, Any] = {
            "scale": head_dim**-0.5,
            "rope": read_rope(config, kind, head_dim, partial=partial),
            "window": config.count("sliding_window") if kind == SLIDING else None,
            "qkv_bias": config.flag("attention_bias"),
            "output_bias": config.flag("attention_bias"),
        }
        return cls(hidden, heads, kv_heads, head_dim, **usual | fields)

    @property
    def channels(self) -> list[int]:
        """A head's channels in the graph, by their numbers in the checkpoint.

        GroupQueryAttention turns the first pairs of a head, and wants them and the head in multiples of 16:

            | each pair's first, zeros | each pair's second, zeros | those that stand still, zeros |
        """
        turning = []
        if rope := self.rope:
            pairs = len(rope.frequencies)
            zeros = [ZERO] * (rope.padded_pairs - pairs)
            turning = [*range(pairs), *zeros, *range(rope.distance, rope.distance + pairs), *zeros]
        still = sorted(set(range(self.head_dim)).difference(turning))
        return [*turning, *still, *[ZERO] * (-len(still) % 16)]

    def build(self, model: ModelBuilder, x: Balanced, index: int) -> str:
        name = f"layers.{index}.self_attn"
        return self.project_output(model, self.mix(model, x, name, index), name)

    def project_output(self, model: ModelBuilder, y: str, name: str) -> str:
        output = model.projection(
            f"{name}.{self.output}", self.hidden, self.heads * self.head_dim, self.output_bias
        )
        weight = output.weight.pick_columns(self.head_dim, self.channels)
        return model.linear(y, f"{name}.{self.output}", replace(output, weight=weight))

    def mix(self, model: ModelBuilder, x: Balanced, name: str, index: int) -> str:
        """All but the output's projection."""
        qkv, size = [self.project(model, x, name), "", ""], len(self.channels)
        norms, heads = (self.q_norm, self.k_norm, self.v_norm), (self.heads, self.kv_heads, self.kv_heads)
        if any(norms):
            qkv = model.split(qkv[0], [n * size for n in heads], [f"{name}.{part}_proj" for part in "qkv"])
            for at, part in enumerate("qkv"):
                qkv[at] = self.normalize(model, qkv[at], name, part, norms[at], heads[at])
        keys, values = (model.cache(f"{index}.{part}", self.kv_heads, size) for part in ("key", "value"))
        return self.attend(model, [*qkv, keys[0], values[0]], name, keys[1], values[1])

    def project(self, model: ModelBuilder, x: Balanced, name: str) -> str:
        """Queries, keys and values side by side."""
        parts = [each.pick(self.head_dim, self.channels) for each in self.projections(model, name)]
        return model.linear(x, f"{name}.qkv_proj", stack(f"{name}.qkv_proj", parts))

    def projections(self, model: ModelBuilder, name: str) -> list[Projection]:
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        return [self.projection(model, f"{name}.{part}_proj", count) for part, count in heads.items()]

    def projection(self, model: ModelBuilder, name: str, heads: int) -> Projection:
        return model.projection(name, heads * self.head_dim, self.hidden, self.qkv_bias)

    def normalize(
        self, model: ModelBuilder, x: str, name: str, part: str, norm: RMSNorm | None, heads: int
    ) -> str:
        if norm is None:
            return x
        share = self.head_dim / len(self.channels)  # the zeros lower a head's mean square to this
        norm = replace(norm, epsilon=norm.epsilon * share, scale=norm.scale * share**0.5)
        gain = norm.gain(model, f"{name}.", self.head_dim).pick_rows(self.head_dim, self.channels)
        return norm.build_by_head(model, x, f"{name}.{part}_norm", gain, heads)

    def attend(self, model: ModelBuilder, inputs: list[str], *outputs: str) -> str:
        """`inputs` are queries, keys, values, past keys and past values."""
        return model.contrib(
            "GroupQueryAttention",
            [*inputs, *model.lengths, *(model.rope_tables(self.rope) if self.rope else ())],
            *outputs,
            num_heads=self.heads,
            kv_num_heads=self.kv_heads,
            scale=self.scale,
            local_window_size=self.window or -1,
            softcap=self.softcap or 0.0,
            do_rotary=int(self.rope is not None),
            rotary_interleaved=0,
        )
