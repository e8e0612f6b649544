"""Which snapshots are worth their memory.

Recurrent state cannot go back, and a sliding window soon cannot either. Such a sequence goes back to a
snapshot, which is a fork of its cache, and reads the tokens from there. It takes them at two kinds of place:

    intervals   every INTERVAL tokens, for a prompt that parts from it anywhere
    turns       where a request begins, where its answer does, and where two prompts were seen to part

A sequence lists its snapshots from the shortest to the longest. Those with a prefix in common share some.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from edgeattn.cache import KVCache, RuntimeManager

INTERVAL = 512
_MOST, _MOST_BYTES = 16, 176 * 2**20
_LATEST_TURNS = 2  # one for undo, and one for retry
_FOR_INTERVALS = 7  # enough for 4,096 tokens
_TURN_REACH = INTERVAL // 2  # going back to a turn is taken to be as likely as to any of this many tokens


class Listed(NamedTuple):
    snapshots: list[KVCache]
    length: int
    """Of their sequence."""


def most_snapshots(manager: RuntimeManager, budget: int | None) -> int:
    """How many all sequences may keep together. A cache that can always be truncated needs none."""
    if not (nbytes := manager.snapshot_nbytes):
        return 0
    most = min(max(_MOST_BYTES // nbytes, _LATEST_TURNS if manager.keeps_states else 0), _MOST)
    return most if budget is None else min(most, budget // 2 // nbytes)


def without_old_turns(snapshots: list[KVCache], most: int) -> list[KVCache]:
    """A chat's short turns must not crowd out the intervals, nor fill all the room with a short context."""
    old = _turns(snapshots)[: -max(most - _FOR_INTERVALS, _LATEST_TURNS)]
    return [each for each in snapshots if each not in old]


def least_useful(sequences: Iterable[Listed], latest: list[KVCache]) -> KVCache | None:
    """The one whose loss would cost least. The last turns among `latest` go last."""
    losses: dict[KVCache, int] = {}
    for listed in sequences:
        for snapshot, loss in _losses(listed):
            losses[snapshot] = max(loss, losses.get(snapshot, 0))
    spared = {each: rank for rank, each in enumerate(_turns(latest)[-_LATEST_TURNS:], 1)}
    return min(losses, key=lambda each: (spared.get(each, 0), losses[each]), default=None)


def _losses(listed: Listed) -> Iterator[tuple[KVCache, int]]:
    """The tokens that each saves, times the places that it serves. So a long context thins out evenly."""
    gaps = [end - start for start, end in pairwise([0, *map(len, listed.snapshots), listed.length])]
    for snapshot, (saved, served) in zip(listed.snapshots, pairwise(gaps), strict=True):
        yield snapshot, saved * (max(served, _TURN_REACH) if _is_turn(snapshot) else max(served, 1))


def _turns(snapshots: list[KVCache]) -> list[KVCache]:
    return list(filter(_is_turn, snapshots))


def _is_turn(snapshot: KVCache) -> bool:
    return len(snapshot) % INTERVAL > 0
