"""Ageing a pool's pages, as dispatches of kernels_cl/age.cl."""

import struct
from collections.abc import Iterator

from edgeattn.gpu.device import MAX_GROUPS, Dispatch, Kernel
from edgeattn.gpu.pages import AgedPages, Pages
from edgeattn.op import Array
from edgeattn.plugin import PageLayout


def dispatches(
    kernel: Kernel, layout: PageLayout, stores: tuple[Pages, AgedPages], sources: Array, targets: Array
) -> Iterator[Dispatch]:
    """One in each layer for each run of pages that are neighbours on both sides."""
    pairs, start = list(zip(sources.tolist(), targets.tolist(), strict=True)), 0

    def follows(at: int) -> bool:
        sides = zip(pairs[at - 1], pairs[at], stores, strict=True)
        return all(page == before + 1 and page % store.most for before, page, store in sides)

    for end in range(1, len(pairs) + 1):
        if end < len(pairs) and follows(end) and (end + 1 - start) * layout.kv_heads <= MAX_GROUPS:
            continue
        first = list(zip(stores, pairs[start], strict=True))
        heads = (page % store.most * layout.kv_heads for store, page in first)
        args = struct.pack("<4i", layout.head_dim, layout.value_dim, *heads)
        for layer in range(layout.layers):
            buffers = tuple(store.find(layer, page)[0] for store, page in first)
            yield Dispatch(kernel, buffers, args, ((end - start) * layout.kv_heads, 1, 1))
        start = end
