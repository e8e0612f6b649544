"""What a form of attention hands to the rewrite."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Shape
from edgeattn.program.manifest import Attention, Cache


@dataclass
class Notes:
    """What the forms want the whole rewrite to know."""

    binary_inputs: set[str] = field(default_factory=set)
    packed: Cache | None = None
    """Where every fused GroupQueryAttention gets its lengths."""
    repaired: bool = False
    """Whether an attention that was left had to be changed for onnxruntime to get it right."""


@dataclass
class Scope:
    """The main graph or a subgraph, while its attentions are matched."""

    builder: Builder
    output_names: dict[ir.Value, str]
    """Those outputs of this graph that are the model's."""
    generating: bool
    """For a Decoder: every attention is causal, and there is no padding."""
    notes: Notes
    proofs: dict[tuple[ir.Value, Shape], Any] = field(default_factory=dict)
    """Layers share their masks."""


@dataclass(frozen=True)
class Site:
    """A form only adds nodes. The rewrite puts them to use, or drops them."""

    attention: Attention
    cache: Cache
    sizes: Shape
    """(batch, queries, keys). Attentions share a cache only if they agree in these."""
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
    also_replaced: dict[ir.Value, ir.Value] = field(default_factory=dict)
    """Other outputs of the matched node, each with what takes its place."""
