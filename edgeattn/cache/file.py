"""A sequence's pages and states into a file, and out of one whose type or page size may differ."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from edgeattn.cache import archive
from edgeattn.cache.conversion import StoredLayer, converted
from edgeattn.cache.group import CacheGroup, PageTable, Smoothing
from edgeattn.cache.opening import token_type
from edgeattn.cache.state import CacheState, SequenceState
from edgeattn.errors import BadInput
from edgeattn.op import KV, KV_TYPES, STORAGE, Array
from edgeattn.op.rounding import ceil_div
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import PageLayout, ageing
from edgeattn.plugin.plan import FIRST_TOKENS, PAGE_SIZES
from edgeattn.plugin.states import NO_SLOT

_SMOOTHING = ("factors", "opening")  # the members that hold a layer's part of each field of Smoothing
_SIZES = ("kv_heads", "head_dim", "value_dim")


def save(state: CacheState, sequence: SequenceState, path: Any, notes: Mapping[str, Any] | None) -> None:
    """One layer in memory at a time. `notes` is JSON of the caller's, kept beside the pages."""
    layers, states, notes = [], [], _as_read_back(notes)
    with archive.writing(path) as file:
        for number, layer in enumerate(state.layers):
            table, group = sequence.tables[layer.group], state.groups[layer.group]
            layers.append({"start": table.start, "first": table.first})
            is_aged = table.pages < 0
            pages = group.pool.read(layer.number, table.pages[~is_aged])
            if group.aged and is_aged.any():
                aged = group.aged.store.read(layer.number, ~table.pages[is_aged])
                _clear_unused(aged, table.length % state.page_size if is_aged[-1] else 0)
                archive.write_array(file, f"aged{number}", aged)
                layers[-1] |= {"aged": archive.checksum(aged), "aged_pages": len(aged)}
            if not is_aged[-1:].any():
                _clear_unused(pages, table.length % state.page_size)
            archive.write_array(file, f"layer{number}", pages)
            layers[-1]["crc32"] = archive.checksum(pages)
            for name, arrays in zip(_SMOOTHING, table.smoothing, strict=True):
                if (array := arrays.get(layer.number)) is not None:
                    archive.write_array(file, f"{name}{number}", array)
                    layers[-1][name] = archive.checksum(array)
        for number in range(len(state.slots.shapes) if sequence.length else 0):
            values = state.slots.read(number, sequence.slot).astype("<f4", copy=False)
            archive.write_array(file, f"state{number}", values)
            states.append({"crc32": archive.checksum(values)})
        header = {
            "model": _model(state),
            "kv": {"keys": state.kv, "values": state.kv},
            "page_size": state.page_size,
            "tokens": sequence.length,
            "layers": layers,
            "states": states,
            "notes": notes,
        }
        archive.write_header(file, header)


def load(state: CacheState, saved: archive.Saved) -> SequenceState:
    """Pages of another type or size are converted. Call it within a change."""
    header = _from_format_1(saved.header) if saved.header["version"] == 1 else saved.header
    for name, ours in _model(state).items():
        if (theirs := header["model"][name]) != ours:
            if name in _SIZES and len(set(theirs)) == len(set(ours)) == 1:
                theirs, ours = theirs[0], ours[0]
            detail = "differs" if name == "rope" else f"is {theirs}, and here it is {ours}"
            raise BadInput(f"{saved.path} is from another model: its {name} {detail}")
    kv = header["kv"]["keys"]
    if kv not in KV_TYPES or header["kv"]["values"] != kv or header["page_size"] not in PAGE_SIZES:
        raise ValueError("its type of page is unknown")
    if type(header["tokens"]) is not int or not 0 <= header["tokens"] <= MAX_TOKENS:
        raise ValueError(f"it declares {header['tokens']} tokens")
    if header["tokens"] > state.max_tokens:
        raise BadInput(f"{saved.path} has {header['tokens']} tokens, above max_tokens={state.max_tokens}")
    tables = tuple(_load_group(state, index, saved, kv) for index in range(len(state.groups)))
    return SequenceState(tables, _load_states(state, saved))


def _from_format_1(header: dict[str, Any]) -> dict[str, Any]:
    """It has one type for keys and values, the same sizes in every layer, and no states."""
    model, layers = header["model"], len(header["layers"])
    sizes = {name: [model[name]] * layers for name in _SIZES}
    return header | {
        "model": model | sizes | {"states": []},
        "kv": dict.fromkeys(("keys", "values"), header["kv"]),
    }


def _load_states(state: CacheState, saved: archive.Saved) -> int:
    if not (state.slots.shapes and saved.header["tokens"]):
        return NO_SLOT
    (slot,) = state.slots.take(1)
    for number, shape in enumerate(state.slots.shapes):
        values = saved.array(f"state{number}", np.dtype("<f4"), shape)
        if archive.checksum(values) != saved.header["states"][number]["crc32"]:
            raise ValueError(f"state {number} fails its checksum")
        state.slots.pool.write(number, slot, values.ravel())
    return slot


def _load_group(state: CacheState, index: int, saved: archive.Saved, kv: KV) -> PageTable:
    group, header = state.groups[index], saved.header
    theirs = replace(group.layout, kv=kv, page_size=header["page_size"])
    layers = [(number, layer) for number, layer in enumerate(state.layers) if layer.group == index]
    length, start, first = (
        header["tokens"],
        *(header["layers"][layers[0][0]][key] for key in ("start", "first")),
    )
    count, was_aged = _saved_pages(
        group, theirs, length, header["layers"][layers[0][0]], saved.size // len(layers)
    )

    # Our first page may start before theirs. The slots between are filler that nothing reads.
    our_start = start // group.layout.page_size * group.layout.page_size
    alike = theirs == group.layout
    is_aged = was_aged if alike else group.due_to_age(length, our_start)
    pages = group.take(ceil_div(length - our_start, group.layout.page_size), is_aged)
    factors, openings = {}, {}
    for number, layer in layers:
        whole, aged = _saved_records(saved, number, theirs, count, was_aged)
        stored = StoredLayer(whole, *_saved_smoothing(saved, number, theirs))
        records, own, opening = converted(stored, group, layer, range(start, length), our_start)
        unchanged = aged if alike and records is whole else None
        ageing.write(group.pool, group.layout, layer.number, pages, records, unchanged)
        factors[layer.number], openings[layer.number] = own, opening
    smoothing = Smoothing.of(factors, {} if (pages < 0).any() else openings)  # ageing ends the opening
    table = PageTable(length, our_start, pages, first, smoothing) if length else group.empty
    group.mark_written(table, our_start)
    return table


def _saved_records(
    saved: archive.Saved, layer: int, layout: PageLayout, count: int, was_aged: slice
) -> tuple[Array, Array | None]:
    """All of a layer's pages as `layout.record`, and the aged ones among them as they were saved."""
    shape = (was_aged.stop - was_aged.start, layout.kv_heads)
    pages = _checked(saved, layer, "layer", layout.record, (count - shape[0], layout.kv_heads))
    if not shape[0]:
        return pages, None
    aged = _checked(saved, layer, "aged", layout.aged_record, shape)
    parts = (pages[: was_aged.start], ageing.widened(aged, layout), pages[was_aged.start :])
    return np.concatenate(parts), aged


def _checked(saved: archive.Saved, layer: int, name: str, dtype: Any, shape: tuple[int, ...] | None) -> Array:
    array = saved.array(f"{name}{layer}", np.dtype(dtype), shape)
    if archive.checksum(array) != saved.header["layers"][layer]["crc32" if name == "layer" else name]:
        raise ValueError(f"layer {layer} fails its checksum")
    return array


def _saved_smoothing(saved: archive.Saved, layer: int, layout: PageLayout) -> list[Array | None]:
    entry, tokens = saved.header["layers"][layer], saved.header["tokens"]
    factors = opening = None
    if "factors" in entry:
        factors = _checked(saved, layer, "factors", "<f4", (layout.kv_heads, layout.head_dim))
    if "opening" in entry:
        opening = _checked(saved, layer, "opening", token_type(layout), None)
        if opening.ndim != 1 or (np.diff(opening["position"], prepend=-1, append=tokens) <= 0).any():
            raise ValueError(f"the opening of layer {layer} is not among its {tokens} tokens")
    return [factors, opening]


def _saved_pages(
    group: CacheGroup, layout: PageLayout, length: int, entry: Mapping[str, Any], room: int
) -> tuple[int, slice]:
    """How many pages a layer has, and which of them have aged."""
    start, first = entry["start"], entry["first"]
    whole = type(start) is type(first) is int
    if not whole or start % layout.page_size or not 0 <= start <= first <= group.first_needed(length):
        raise ValueError(f"a layer of {length} tokens cannot start at {start} and {first}")
    pages = ceil_div(length - start, layout.page_size)
    skipped, aged = max(FIRST_TOKENS - start, 0) // layout.page_size, entry.get("aged_pages", 0)
    most = max(pages - skipped, 0) if STORAGE[layout.kv].ages else 0
    if type(aged) is not int or not 0 <= aged <= most:
        raise ValueError(f"{aged} of its {pages} pages of {layout.kv} cannot have aged")
    nbytes = (pages - aged) * layout.record.itemsize + aged * layout.aged_record.itemsize
    if nbytes * layout.kv_heads > room:
        raise ValueError(f"it declares {length} tokens, and is too small to hold them")
    return pages, slice(skipped, skipped + aged)


def _model(state: CacheState) -> dict[str, Any]:
    """What a manager must share with the one that saved."""
    layouts = [state.groups[layer.group].layout for layer in state.layers]
    ropes = [layer.rope for layer in state.layers]
    return {
        "layers": len(layouts),
        **{name: [getattr(each, name) for each in layouts] for name in _SIZES},
        "states": [list(shape) for shape in state.slots.shapes],
        "windows": [layer.window for layer in state.layers],
        # In float32, so that the last bit of another machine's pow() does not matter.
        "rope": [
            rope and [rope.interleaved, archive.checksum(np.array(rope.frequencies, "<f4"))] for rope in ropes
        ],
    }


def _as_read_back(notes: Any) -> dict[str, Any]:
    """JSON makes every key a string, which changes the order in which the header's checksum takes them."""
    try:
        return dict(json.loads(json.dumps(dict(notes or {}))))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"notes must be a dict that JSON can hold: {error}") from error


def _clear_unused(pages: Array, slot: int) -> None:
    """Unused slots may hold what is left of another conversation."""
    for field in pages.dtype.names or ():
        if slot and field not in ("key_offset", "rotated"):
            pages[field][-1, :, slot:] = 0
