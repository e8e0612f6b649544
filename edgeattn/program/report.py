"""What became of a model's attentions."""

from dataclasses import dataclass

from edgeattn.program.manifest import Left


@dataclass(frozen=True)
class Report:
    fused: int
    """How many attentions run on the backend."""
    left: tuple[Left, ...]
    """Those that stay in onnxruntime, each with `.node` and `.reason`."""
    backend: str
    obstacle: str | None
    """What keeps the backend from running the rest of the model."""
    on_device: bool
    """Whether the whole model runs on a GPU."""

    @property
    def whole_model(self) -> bool:
        """Whether the backend runs the whole model, be it the CPU or a GPU."""
        return self.obstacle is None
