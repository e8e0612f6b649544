"""A step's part for a request whose cache lacks only its last token: that token, and perhaps a draft.

The cache takes the draft as if it were right. What was wrong is taken back before the request's next step:
by truncating, or where that cannot be done, by going back to the sequence's fallback and reading on.
"""

import numpy as np

from edgeattn.cache import KVCache
from edgeattn.decode.capacity import Capacity
from edgeattn.decode.decoder import Decoder
from edgeattn.decode.drafter import MOST_DRAFTED
from edgeattn.decode.prefill import begin
from edgeattn.decode.prefix_cache import PrefixCache
from edgeattn.decode.request import DecodeRequest
from edgeattn.decode.snapshots import INTERVAL


def decoding_cache(
    request: DecodeRequest, prefixes: PrefixCache, capacity: Capacity, decoder: Decoder
) -> KVCache | None:
    """The request's cache, if that lacks only the last token."""
    sequence, before = request.sequence, len(request.tokens) - 1
    if (
        request.after is None
        or before >= (sequence.limit or capacity.tokens)
        or before == decoder.rope_switch
    ):
        return None
    if sequence.tokens is request.with_draft:
        prefixes.align(sequence, request.tokens, before, decoder.manager)
    elif sequence.tokens is not request.after:
        return None
    cache = sequence.cache
    return cache if cache is not None and len(cache) == before else None


def room_for_drafts(requests: int, decoder: Decoder) -> int:
    """For each of that many in one step. Together they already share one reading of the weights."""
    return max(min(MOST_DRAFTED + 1, decoder.prefill_size) // requests - 1, 0)


def plan_decode(
    request: DecodeRequest,
    cache: KVCache,
    room: int,
    prefixes: PrefixCache,
    capacity: Capacity,
    decoder: Decoder,
) -> list[int]:
    """The tokens to feed. The request's draft is cut to what is among them."""
    sequence, tokens = request.sequence, request.tokens
    length = len(tokens)
    if request.draft:
        del request.draft[max(min(room, _reach(request, prefixes, capacity, decoder) - length), 0) :]
    if request.draft:
        tokens = request.with_draft = np.concatenate([tokens, np.array(request.draft, tokens.dtype)])
    sequence.tokens = tokens
    if not request.has_begun:
        begin(request, prefixes)
    if prefixes.needs_fallbacks and request.certain >= length - 1:
        sequence.fallback = cache.fork() if request.certain < len(tokens) else None
    return [tokens.item(length - 1), *request.draft]


def _reach(request: DecodeRequest, prefixes: PrefixCache, capacity: Capacity, decoder: Decoder) -> int:
    """The length up to which nothing happens to a sequence but that it grows."""
    length = len(request.tokens)
    ends = [request.sequence.limit or capacity.tokens]
    ends.append(decoder.manager.next_ageing(length) - 1)  # an aged page cannot be taken back
    if decoder.rope_switch is not None and length <= decoder.rope_switch:
        ends.append(decoder.rope_switch)
    if prefixes.most_snapshots:  # a snapshot should hold no wrong token
        ends.append(length + -length % INTERVAL - 1)
    if prefixes.needs_fallbacks and request.certain < length - 1:  # the fallback is in use
        ends.append(length)
    return min(ends)
