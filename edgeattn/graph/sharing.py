"""Attentions that use an earlier layer's keys and values, as Gemma 4's last layers do.

    GroupQueryAttention(q1, k, v, past)            -> out1, present
    GroupQueryAttention(q2, none, none, present)   -> out2              "none" has no tokens

The second is the same as GroupQueryAttention(q2, k, v, past). It is rewritten so, and matched like any other.
An attention that then brings just what an earlier one brought needs no layer of its own in the cache.
"""

from collections.abc import Hashable

import onnx_ir as ir

from edgeattn.graph.builder import Builder
from edgeattn.graph.facts import Facts
from edgeattn.graph.nodes import attribute, behind, kind, made_by, optional, required, used_output
from edgeattn.graph.site import Site
from edgeattn.program.manifest import Attention

_GROUPED = "ms.GroupQueryAttention"
_OF_KEYS = range(1, 5)  # the inputs: keys, values, and the past of each
_OF_PLACES = range(5, 10)  # lengths, RoPE's tables and positions
_SETTINGS = ("kv_num_heads", "do_rotary", "rotary_interleaved")


def bring_source_keys(builder: Builder, node: ir.Node) -> None:
    if (source := _source(builder.facts, node)) is None:
        return
    if optional(source, 1) is None:
        _unpack(builder, source)
    for index in _OF_KEYS:
        node.replace_input_with(index, optional(source, index))
    node.resize_outputs(3)  # onnxruntime wants presents where there are new keys, should the node stay there
    for index in (1, 2):
        node.outputs[index].name = f"edgeattn/unused_{next(builder.facts.numbers)}"


def keys_of(site: Site) -> Hashable:
    """Equal for two attentions only if they put the same in their caches."""
    found = site.attention
    return site.k or site.q, site.v, site.angles, site.cache, found.past, found.kv_heads, found.interleaved


def can_share(attention: Attention, source: Attention) -> bool:
    """The source's layer must hold all that `attention` sees."""
    sees_no_more = source.window is None or (attention.window or source.window + 1) <= source.window
    return sees_no_more and attention.past is not None and not (attention.present or attention.packed)


def _source(facts: Facts, node: ir.Node) -> ir.Node | None:
    if kind(node) != _GROUPED or any(used_output(node, index) for index in (1, 2, 3)):
        return None
    presents = [behind(optional(node, index), "Identity") for index in (3, 4)]
    source = made_by(presents[0], _GROUPED)
    if source is None or list(source.outputs[1:3]) != presents or source.graph is not node.graph:
        return None
    if any((facts[optional(node, index)].shape or ())[1:2] != (0,) for index in (1, 2)):
        return None
    alike = all(optional(node, index) is optional(source, index) for index in _OF_PLACES)
    alike &= all(attribute(node, name, 0) == attribute(source, name, 0) for name in _SETTINGS)
    # Norms and quantization inside the op change the keys, and a cache that evicts moves them.
    plain = all(not any(x.inputs[12:]) and not attribute(x, "sliding_window_cache") for x in (node, source))
    return source if alike and plain else None


def _unpack(builder: Builder, node: ir.Node) -> None:
    packed, counts = required(node, 0), [attribute(node, "num_heads"), *[attribute(node, "kv_num_heads")] * 2]
    dim = int(builder.facts.shape(packed, 3)[2]) // sum(counts)  # type: ignore[arg-type]
    for index, part in enumerate(builder.split(packed, [count * dim for count in counts])):
        node.replace_input_with(index, part)
