"""Look tokens up in a tied table before it is reshaped.

    head's codes -> Reshape -> GatherBlockQuantized(ids)

That is how genai's builder shares the table. onnxruntime would fold the Reshape, into a second copy of it.
"""

import onnx_ir as ir

from edgeattn.graph import tidy
from edgeattn.graph.builder import Builder
from edgeattn.graph.nodes import attribute, kind, made_by


def gather_first(builder: Builder) -> None:
    facts = builder.facts
    for node in list(builder.graph):
        if kind(node) != "ms.GatherBlockQuantized" or len(node.inputs) != 3:
            continue
        table, ids, scales = node.inputs
        reshape = made_by(table, "Reshape")
        if reshape is None or attribute(node, "gather_axis") or attribute(node, "quantize_axis", 1) != 1:
            continue
        match facts[reshape.inputs[0]].shape, facts[table].shape, facts[scales].shape, facts[ids].shape:
            case (int(rows), *_), (int(same), int(width)), (_, _), (1, tokens) if rows == same:
                # The rows of the tokens are a table of one entry.
                codes = builder.reshape(builder.op("Gather", reshape.inputs[0], ids), (1, tokens, width))
                for index, value in enumerate(
                    (codes, builder.constant([0]), builder.op("Gather", scales, ids))
                ):
                    node.replace_input_with(index, value)
                node.attributes["quantize_axis"] = ir.AttrInt64("quantize_axis", 2)
    tidy.remove_dead(builder.graph)
