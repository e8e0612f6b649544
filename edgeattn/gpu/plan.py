"""What kernels are told about a slice. All that changes from one token to the next is in one buffer of words,
the plan, so that the dispatches stay the same and can be replayed.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum, auto
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from edgeattn.gpu.slices import Part
from edgeattn.gpu.tiling import ROLES, Role, role_of
from edgeattn.op import STORAGE, Array, AttentionSpec
from edgeattn.op.rounding import ceil_div, round_up
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.plugin import SequencePlan, records

_ROOMY_WORDS = 2**16  # a larger plan, which only a mask makes, has its room doubled as it grows
_KEYS_A_ROW = 20  # in a split at least: its queries and partial results then add a fifth to int8's bytes


class Args(NamedTuple):
    """As in kernels_cl/attention.h."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    softcap: float
    output_scale: float
    window: int
    masked: int
    pairs: int
    interleaved: int
    query_rows: int
    q_at: int
    k_at: int
    v_at: int
    pitch: int
    smoothing_at: int
    layer: int
    result_at: int
    alibi_at: int
    sinks_at: int
    q_angles_at: int
    k_angles_at: int
    padding_at: int
    tasks_at: int = 0
    tasks: int = 0
    block_rows: int = 0
    first_page: int = 0
    end_page: int = 0
    skip: int = 0
    stride: int = 0
    resume: int = 0

    def pack(self) -> bytes:
        return struct.pack("<4i3f25i", *self)


class Append(NamedTuple):
    """A Task of kernels_cl/rearrange.cl."""

    page: int
    first: int
    end: int
    slot: int
    token: int


class QueryBlock(NamedTuple):
    """As in kernels_cl/attention.h."""

    table_at: int
    first_row: int
    rows: int
    first_query: int
    position: int
    begin: int
    end: int
    span: int
    first_partial: int
    mask_at: int
    mask_head: int
    mask_query: int


_BLOCK = struct.Struct(f"{len(QueryBlock._fields)}i")


class _Use(IntEnum):
    """What a block is for. Without aged pages, the same one is attended and merged."""

    WHOLE = auto()
    INT8 = auto()
    AGED = auto()
    MERGE = auto()


_USES = tuple(product(ROLES, _Use))


class Launch(NamedTuple):
    """Blocks of one role, whose keys lie in one type of page."""

    role: Role
    tasks_at: int
    blocks: int
    splits: int
    passes: int
    aged: bool
    merges: bool


class Outline(NamedTuple):
    """All that a slice's dispatches depend on."""

    args: Args
    """With the tasks of rearrange.cl."""
    launches: tuple[Launch, ...]
    partial_rows: int


class Grain(NamedTuple):
    """How the kernels take their work."""

    page_size: int
    rows: Mapping[Role, int]
    tiles: Mapping[Role, int]
    splits: Mapping[Role, int]
    stride: int
    ages: bool
    """A block's keys are then three pieces: before, in and after the aged pages. No split spans two."""

    @property
    def pieces(self) -> int:
        return 3 if self.ages else 1

    def splits_of(self, role: Role, rows: int) -> int:
        """The most that each block of so many rows has. Few blocks alone would leave the device idle."""
        return max(self.splits[role] // max(ceil_div(rows, self.rows[role]), 1), self.pieces)


class Plan(NamedTuple):
    outline: Outline
    words: Array
    """int32."""
    nbytes: int
    """What they can come to while the pool does not grow."""


def make(
    parts: Sequence[Part], spec: AttentionSpec, grain: Grain, limits: tuple[int, int], band: int | None
) -> Plan:
    """`limits` are the pool's capacity in pages, and the bytes of the largest buffer."""
    capacity, buffer_bytes = limits
    words = _Words()
    args = _add_args(words, parts, spec, grain.page_size, band)

    # The blocks go before the page tables and masks that they point to, whose sizes change with the lengths.
    asking = [(part, role_of(len(part.queries))) for part in parts if part.queries]
    count = sum(ceil_div(len(part.queries) * spec.group, grain.rows[role]) for part, role in asking)
    count *= grain.pieces + 1 if grain.ages else 1  # and one to merge them
    table_at, room = words.add_ints([0] * (count * len(QueryBlock._fields))), words.count

    blocks: dict[tuple[Role, _Use], list[QueryBlock]] = {each: [] for each in _USES}
    splits = dict.fromkeys(ROLES, 1)
    first_query = partial_rows = 0
    for part, role in asking:
        sequence, rows = part.sequence, grain.rows[role]
        numbers, aged = _by_type(sequence, grain.page_size) if grain.ages else (sequence.pages, range(0))
        pages_at = words.add(numbers) - sequence.start // grain.page_size
        position = sequence.length - sequence.queries + part.queries.start
        mask, mask_rows = _add_mask(words, part, spec)
        room += max(capacity, len(sequence.pages)) * (1 + mask_rows * grain.page_size)
        all_rows = len(part.queries) * spec.group
        most_splits = grain.splits_of(role, all_rows)
        for first in range(0, all_rows, rows):
            live = min(rows, all_rows - first)
            positions = (position + first // spec.group, position + (first + live - 1) // spec.group)
            begin, end = _visible(sequence, positions, args.window, grain.page_size)
            span = max(ceil_div(end - begin, most_splits - grain.pieces + 1), _KEYS_A_ROW * live)
            keys = (begin, end, round_up(span, grain.tiles[role]))
            block = QueryBlock(pages_at, first, live, first_query, position, *keys, partial_rows, *mask)
            pieces = _pieces(block, aged, spec.kv_heads * rows) if grain.ages else [(_Use.WHOLE, block)]
            for use, piece in pieces:
                blocks[role, use].append(piece)
            partial_rows += most_splits * spec.kv_heads * rows
        splits[role] = max(splits[role], most_splits)
        first_query += len(part.queries)

    launches = []
    for (role, use), listed in blocks.items():
        if listed:
            longest = max(min(each.span, each.end - each.begin) for each in listed)
            passes = 0 if use is _Use.MERGE else ceil_div(longest, grain.stride)
            kind = (use is _Use.AGED, use in (_Use.WHOLE, _Use.MERGE))
            launches.append(Launch(role, table_at, len(listed), splits[role], passes, *kind))
            for block in listed:
                _BLOCK.pack_into(words.data, 4 * table_at, *block)
                table_at += len(block)
    room = min(room, max(_ROOMY_WORDS, 1 << words.count.bit_length()), buffer_bytes // 4)
    return Plan(
        Outline(args, tuple(launches), partial_rows),
        np.frombuffer(words.data, np.int32),
        4 * max(room, words.count),
    )


def _by_type(sequence: SequencePlan, page_size: int) -> tuple[Array, range]:
    """Each page's number in its own store, and the keys that have aged."""
    (aged,) = np.nonzero(sequence.pages < 0)
    first = sequence.start + page_size * (aged.item(0) if len(aged) else 0)
    return np.maximum(sequence.pages, ~sequence.pages), range(first, first + page_size * len(aged))


def _pieces(block: QueryBlock, aged: range, split_rows: int) -> Iterator[tuple[_Use, QueryBlock]]:
    """A block for each piece of the keys, even an empty one. Their partial results follow each other."""
    inner = (min(max(key, block.begin), block.end) for key in (aged.start, aged.stop))
    edges, splits = [block.begin, *inner, block.end], 0
    for use, (begin, end) in zip((_Use.INT8, _Use.AGED, _Use.INT8), pairwise(edges), strict=True):
        first_partial = block.first_partial + splits * split_rows
        yield use, block._replace(begin=begin, end=end, first_partial=first_partial)
        splits += ceil_div(end - begin, block.span)
    yield _Use.MERGE, block._replace(begin=0, end=splits, span=1)


def _visible(
    sequence: SequencePlan, positions: tuple[int, int], window: int, page_size: int
) -> tuple[int, int]:
    """The keys that queries from the first position to the last may see, from the start of a page."""
    if not window:
        return sequence.start, sequence.length
    begin = max(sequence.start, (positions[0] - window + 1) // page_size * page_size)
    return begin, max(begin, positions[1] + 1)


class _Words:
    """Each `add` returns the place of what it got. The first word is spare, so that 0 can mean none."""

    def __init__(self) -> None:
        self.data, self.count = bytearray(4), 1

    def add(self, x: Array | None, dtype: type = np.int32) -> int:
        return 0 if x is None else self._add(np.asarray(x, dtype).tobytes())

    def add_ints(self, ints: Sequence[int]) -> int:
        return self._add(struct.pack(f"{len(ints)}i", *ints))

    def _add(self, content: bytes) -> int:
        self.data += content
        at, self.count = self.count, len(self.data) // 4
        return at


def _places(parts: Sequence[Part], spec: AttentionSpec, band: int | None) -> tuple[int, ...]:
    """The Args from `q_at` to `pitch`, and `result_at`.

    Without `band`, `qkv` has the parts' queries, then their keys, then their values, and no other rows. With
    it, a row has all three of a token, or only the queries in a step that appends nothing.
    """
    q, k, v = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.kv_heads * spec.value_dim
    if band is None:
        k_at = q * sum(len(part.queries) for part in parts)
        return 0, k_at, k_at + k * sum(len(part.appended) for part in parts), 0, 0
    query, key, pitch = 0, 0, q
    for part in reversed(parts):
        query = part.query_rows.start % band if part.queries else query
        key = part.key_rows.start % band if part.appended else key
        pitch = q + k + v if part.sequence.appended else pitch
    places = (query * pitch, key * pitch + q, key * pitch + q + k)
    return *places, pitch, query * spec.heads * spec.value_dim


def _add_args(
    words: _Words, parts: Sequence[Part], spec: AttentionSpec, page_size: int, band: int | None
) -> Args:
    """Adds all that they point to, but for the blocks."""
    query_rows, key_rows = [part.query_rows for part in parts], [part.key_rows for part in parts]
    q_angles_at, appends = words.add(_angles(spec, query_rows), np.float32), _appends(parts, page_size)
    q_at, k_at, v_at, pitch, result_at = _places(parts, spec, band)
    return Args(
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        value_dim=spec.value_dim,
        scale=spec.scale,
        softcap=spec.softcap or 0.0,
        output_scale=spec.output_scale,
        window=(spec.window or MAX_TOKENS) if spec.causal else 0,
        masked=spec.mask is not None,
        pairs=0 if spec.rotation is None else spec.rotation.cos.shape[1],
        interleaved=spec.rotation is not None and spec.rotation.interleaved,
        query_rows=sum(len(part.queries) for part in parts) * spec.group,
        q_at=q_at,
        k_at=k_at,
        v_at=v_at,
        pitch=pitch,
        result_at=result_at,
        smoothing_at=words.add(_exponents(spec), np.uint8),
        layer=0,
        alibi_at=words.add(spec.alibi, np.float32),
        sinks_at=words.add(spec.sinks, np.float32),
        q_angles_at=q_angles_at,
        k_angles_at=q_angles_at if key_rows == query_rows else words.add(_angles(spec, key_rows), np.float32),
        padding_at=words.add(_padding(parts, spec)),
        tasks_at=words.add_ints([word for task in appends for word in task]),
        tasks=len(appends),
    )


def _exponents(spec: AttentionSpec) -> Array | None:
    """The exponent byte of each smoothing factor, in whole quads. All sequences share them."""
    if spec.smoothing is None:
        return None
    exponents = spec.smoothing.view(np.uint32) >> 23
    padding = -spec.head_dim % 4
    return np.pad(exponents, [(0, 0)] * 3 + [(0, padding)], constant_values=127) if padding else exponents


def _angles(spec: AttentionSpec, rows: Sequence[slice]) -> Array | None:
    """For each token, its cosines and then its sines."""
    if (rotation := spec.rotation) is None:
        return None
    own = [np.concatenate([rotation.cos[each], rotation.sin[each]], axis=1) for each in rows]
    return own[0] if len(own) == 1 else np.concatenate(own)


def _padding(parts: Sequence[Part], spec: AttentionSpec) -> Array | None:
    """bool (appended tokens, kv_heads): the keys that may not become a page's offset."""
    if spec.mask is None or not STORAGE[spec.kv].quantized:
        return None
    found = []
    for part in parts:
        sequence, new = part.sequence, part.appended
        mask = spec.mask_of(part.number, sequence.queries, sequence.length)
        assert mask is not None
        past = sequence.length - sequence.appended
        hidden = records.padding(mask[..., past + new.start : past + new.stop], spec.kv_heads)
        found.append(np.zeros((len(new), spec.kv_heads), bool) if hidden is None else hidden.T)
    return np.concatenate(found)


def _appends(parts: Sequence[Part], page_size: int) -> list[Append]:
    tasks, token = [], 0
    for part in parts:
        sequence = part.sequence
        place = sequence.length - sequence.appended + part.appended.start - sequence.start
        stop = place + len(part.appended)
        while place < stop:
            index, first = divmod(place, page_size)
            page, end = int(sequence.pages[index]), min(page_size, first + stop - place)
            tasks += [Append(page, first, end, slot, token - first) for slot in range(first // 4 * 4, end, 4)]
            place, token = place + end - first, token + end - first
    return tasks


def _add_mask(words: _Words, part: Part, spec: AttentionSpec) -> tuple[tuple[int, int, int], int]:
    """Adds the part's rows of the mask, as biases. Returns the Block's fields for it, and how many rows."""
    sequence = part.sequence
    mask = spec.mask_of(part.number, sequence.queries, sequence.length)
    if mask is None:
        return (0, 0, 0), 0
    mask = mask[:, part.queries.start : part.queries.stop, sequence.start :]
    if mask.strides[1] == 0:
        mask = mask[:, :1]
    heads, queries, keys = mask.shape
    at = words.add(
        np.where(mask, np.float32(0), np.float32(-np.inf)) if mask.dtype == bool else mask, np.float32
    )
    strides = (queries * keys if heads > 1 else 0, keys if queries > 1 else 0)
    return (at - sequence.start, *strides), heads * queries
