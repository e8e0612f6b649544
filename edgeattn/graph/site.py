"""What a form of attention hands to the rewrite."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.manifest import Attention, Cache
from edgeattn.graph.sizes import Size


@dataclass
class Scope:
    """The main graph or a subgraph, while its attentions are matched."""

    builder: Builder
    output_names: dict[ir.Value, str]
    """Those outputs of this graph that are the model's."""
    generating: bool
    """For a Decoder: every attention is causal, and there is no padding."""
    binary_inputs: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Site:
    """A form only adds nodes. The rewrite puts them to use, or drops them."""

    attention: Attention
    cache: Cache
    keys: Size
    """Attentions share a cache only if they have as many keys."""
    result: ir.Value
    """What the fused node replaces."""
    finish: Callable[[ir.Value], ir.Value]
    """From the fused node's output to the shape of `result`."""
    q: ir.Value
    k: ir.Value | None
    v: ir.Value | None
    mask: ir.Value | None = None
    angles: tuple[ir.Value, ir.Value] | None = None
    presents: tuple[ir.Value, ...] = ()
    """The graph's outputs that the cache stands for."""
