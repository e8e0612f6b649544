"""One module for each way of writing attention. Each turns a node into a Site, or raises NoMatch."""

from collections.abc import Callable

import onnx_ir as ir

from edgeattn.graph.forms import grouped, microsoft, spelled, standard
from edgeattn.graph.site import Scope, Site

FORMS: dict[str, Callable[[Scope, ir.Node], Site | None]] = {
    "Softmax": spelled.match,
    "Attention": standard.match,
    "ms.Attention": microsoft.match_projecting,
    "ms.QAttention": microsoft.match_projecting,
    "ms.MultiHeadAttention": microsoft.match_multi_head,
    "ms.GroupQueryAttention": grouped.match,
}
