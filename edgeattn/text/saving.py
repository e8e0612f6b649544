"""A conversation as a file: its cache's file, with the rest in the notes. docs/text.md has the fields."""

from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.errors import BadInput, DeviceLost
from edgeattn.files import as_path
from edgeattn.op import Array
from edgeattn.text.chat import message
from edgeattn.text.engine import Engine
from edgeattn.text.history import History, Turn
from edgeattn.text.origin import Origin
from edgeattn.text.reading import checked_text
from edgeattn.text.slide import LEAST_LIMIT
from edgeattn.text.slots import NO_TOKENS, Held, Slot

VERSION = 1


class Saver:
    def __init__(self, engine: Engine, origin: Origin) -> None:
        self._engine, self._origin = engine, origin

    def save(self, path: Any, history: History, slot: Slot) -> None:
        path, engine = as_path(path), self._engine
        notes = {
            "version": VERSION,
            "model": self._origin.fingerprint,
            "weights": self._origin.weights,
            "system": history.system,
            "tokens": history.tokens.tolist(),
            "turns": [
                {"texts": [each["content"] for each in messages], "start": start, "replaced": replaced}
                for messages, start, replaced in history.turns
            ],
            "limit": slot.limit,
        }

        def write(held: Held | None) -> None:
            cache, tokens = held or (engine.runner.decoder.manager.new(), NO_TOKENS)
            cache.save(path, notes={"conversation": notes | {"cached": tokens[: len(cache)].tolist()}})

        with engine.lock:
            engine.rewind(slot, history.tokens)
            try:
                write(slot.held)
            except (DeviceLost, MemoryError):  # the tokens alone are the conversation
                write(None)

    def resume(self, path: Any) -> tuple[History, Slot]:
        from edgeattn.cache.archive import read_notes

        path, engine = as_path(path), self._engine
        notes, slot = read_notes(path).get("conversation"), engine.slots.new()
        if not isinstance(notes, dict):
            raise BadInput(f"{path} holds a cache but no conversation: open it with CacheManager.load")
        vocab_size = engine.runner.decoder.vocab_size
        if type(version := notes.get("version")) is int and version > VERSION:
            raise BadInput(
                f"{path} has conversation version {version}, and this edgeattn reads up to {VERSION}: "
                "update edgeattn"
            )
        if notes.get("model") != self._origin.fingerprint:
            raise BadInput(f"{path} is from another model: resume it with the one that saved it")
        try:
            history, cached = _history(notes, vocab_size), _tokens(notes["cached"], vocab_size)
            same_weights, limit = notes["weights"] == self._origin.weights, notes["limit"]
        except (ValueError, LookupError, TypeError) as error:
            raise BadInput(f"{path} is damaged: {error!r:.200}") from None
        if engine.slides and type(limit) is int and LEAST_LIMIT <= limit <= (engine.context or limit):
            slot.limit = limit
        if same_weights:
            self._load_cache(path, slot, cached)
        return history, slot

    def _load_cache(self, path: Path, slot: Slot, tokens: Array) -> None:
        """Where there is no room for it now, the next turn rebuilds it or says what is missing."""
        with self._engine.lock:
            for _ in range(2):
                try:
                    cache = self._engine.runner.decoder.manager.load(path)
                except (MemoryError, DeviceLost):
                    self._engine.tidy()
                    continue
                if len(cache) != len(tokens):
                    raise BadInput(f"{path} is damaged: it lists {len(tokens)} tokens for {len(cache)} keys")
                slot.held = Held(cache, tokens)
                return


def _history(notes: dict[str, Any], vocab_size: int) -> History:
    tokens, turns = _tokens(notes["tokens"], vocab_size), []
    length = len(tokens)
    for turn in reversed(notes["turns"]):
        texts, start, replaced = turn["texts"], turn["start"], _tokens(turn["replaced"], vocab_size)
        if type(start) is not int or not 0 <= start <= length:
            raise ValueError(f"a turn starts at token {start} of {length}")
        roles = ("user", "assistant") if texts else ()
        messages = (message(role, checked_text(role, text)) for role, text in zip(roles, texts, strict=True))
        turns.append(Turn(tuple(messages), start, tuple(replaced.tolist())))
        length = start + len(replaced)
    system = None if notes["system"] is None else checked_text("system", notes["system"])
    return History(system, tokens, tuple(reversed(turns)))


def _tokens(values: Any, vocab_size: int) -> Array:
    if not isinstance(values, list) or not all(
        type(each) is int and 0 <= each < vocab_size for each in values
    ):
        raise ValueError("a token is not in the vocabulary")
    return np.array(values, np.int32)
