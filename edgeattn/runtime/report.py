"""What became of a model's attentions."""

from dataclasses import dataclass

from edgeattn.graph.manifest import Left


@dataclass(frozen=True)
class Report:
    fused: int
    """How many attentions run on the backend."""
    left: tuple[Left, ...]
    """Those that stay in onnxruntime, each with `.node` and `.reason`."""
    backend: str
    obstacle: str | None
    """What keeps the rest of the model off the backend's device."""

    @property
    def on_device(self) -> bool:
        """Whether the whole model runs there."""
        return self.obstacle is None
