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
    on_device: bool = False
    """Whether the rest of the model runs on the backend's device too."""
    obstacle: str | None = None
    """Why it does not."""
