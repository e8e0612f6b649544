"""The gated MLP, and its activations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from edgeattn.errors import Unsupported
from edgeattn_models.balance import Balanced
from edgeattn_models.settings import JsonObject
from edgeattn_models.tensor import Projection

if TYPE_CHECKING:
    from edgeattn_models.builder import ModelBuilder

_ACTIVATIONS = {
    **dict.fromkeys(["silu", "swish"], "silu"),
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(
        ["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"],
        "gelu_pytorch_tanh",
    ),
}


@dataclass(frozen=True)
class GatedMLP:
    """down(activation(gate(x)) * up(x))."""

    hidden: int
    intermediate: int
    activation: str = "silu"
    bias: bool = False
    name: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    @classmethod
    def read(cls, config: JsonObject, key: str = "hidden_act", **fields: Any) -> GatedMLP:
        """`key` names the activation, and `fields` are those that the family sets itself."""
        activation = read_activation(config, key)
        fields = {"intermediate": config.count("intermediate_size"), "bias": config.flag("mlp_bias")} | fields
        return cls(config.count("hidden_size"), activation=activation, **fields)

    def projections(self, model: ModelBuilder, name: str) -> list[Projection]:
        """The gate's and the up's."""
        shape = (self.intermediate, self.hidden)
        return [model.projection(f"{name}.{part}", *shape, self.bias) for part in (self.gate, self.up)]

    def build(self, model: ModelBuilder, x: Balanced, index: int) -> str:
        name, balance = f"layers.{index}.{self.name}", model.balance()
        gate_proj, up_proj = self.projections(model, name)
        gate = model.linear(x, f"{name}.gate_proj", gate_proj)
        up = model.linear(x, f"{name}.up_proj", up_proj.outputs(balance.producer))
        gated = model.node("Mul", [activate(model, gate, self.activation, name), up], f"{name}/gated")
        shape = (self.hidden, self.intermediate)
        return model.dense(Balanced(gated, balance), f"{name}.{self.down}", *shape, self.bias)


class FusedMLP(GatedMLP):
    """One whose checkpoint has the up's rows below the gate's, in one matrix."""

    def projections(self, model: ModelBuilder, name: str) -> list[Projection]:
        size = self.intermediate
        both = model.projection(f"{name}.{self.gate}", 2 * size, self.hidden, self.bias)
        return [both.slice(0, size), both.slice(size, 2 * size)]


def read_activation(config: JsonObject, key: str, default: str | None = None) -> str:
    activation = config.values.get(key, default)
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise Unsupported(
            f"{config.path} has {key} = {activation!r:.60}, and edgeattn converts SiLU and GELU: "
            "export the model to ONNX and name that file"
        )
    return _ACTIVATIONS[activation]


def activate(model: ModelBuilder, x: str, activation: str, name: str) -> str:
    if activation == "silu":  # onnxruntime fuses this pair
        return model.node("Mul", [x, model.node("Sigmoid", [x], f"{name}/sigmoid")], f"{name}/act")
    return model.node("Gelu", [x], f"{name}/act", approximate="none" if activation == "gelu" else "tanh")
