"""One module for each way of writing attention. Each turns a node into a Site, or raises NoMatch."""

from collections.abc import Callable

import onnx_ir as ir

from edgeattn.graph.forms import grouped
from edgeattn.graph.site import Scope, Site

FORMS: dict[str, Callable[[Scope, ir.Node], Site | None]] = {
    "ms.GroupQueryAttention": grouped.match,
}
