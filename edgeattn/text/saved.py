"""What a saved conversation holds beside its pages, in every release's format. See docs/formats.md."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import Array
from edgeattn.program.typed import parse
from edgeattn.text.history import History, Turn
from edgeattn.text.messages import checked_messages, message
from edgeattn.text.reading import checked_text
from edgeattn_models.loading.identity import Identity

VERSION = 2


@dataclass(frozen=True)
class Record:
    model: Identity
    vocabulary: str | None
    """A hash of the text that the tokens stood for."""
    template: str | None
    """A hash of what the chat template made of the messages. Format 1 lacks it."""
    history: History
    cached: Array
    """The tokens that the file's pages hold."""
    limit: int | None

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "model": asdict(self.model),
            "vocabulary": self.vocabulary,
            "template": self.template,
            "system": self.history.system,
            "tokens": self.history.tokens.tolist(),
            "turns": [
                turn._asdict() | {"messages": [*map(dict, turn.messages)], "variables": dict(turn.variables)}
                for turn in self.history.turns
            ],
            "cached": self.cached.tolist(),
            "limit": self.limit,
        }


def read_record(notes: dict[str, Any], path: Path) -> Record:
    """From a cache file's notes. Fields that it does not know are passed over."""
    fields = dict(notes).get("conversation")
    if not isinstance(fields, dict):
        raise BadInput(f"{path} holds a cache but no conversation: open it with CacheManager.load")
    if type(version := fields.get("version")) is int and version > VERSION:
        raise BadInput(
            f"{path} has conversation version {version}, and this edgeattn reads up to {VERSION}: "
            "update edgeattn"
        )
    try:
        if version == 1:
            fields = _from_format_1(fields)
        return Record(
            parse(Identity, fields["model"]),
            parse(str | None, fields["vocabulary"]),
            parse(str | None, fields.get("template")),
            _history(fields),
            _tokens(fields["cached"]),
            parse(int | None, fields["limit"]),
        )
    except (ValueError, LookupError, TypeError) as error:
        raise BadInput(f"{path} is damaged: {error!r:.200}") from None


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    def messages(texts: list[str]) -> list[Any]:
        return [message(*each) for each in zip(("user", "assistant") if texts else (), texts, strict=True)]

    return fields | {
        "model": {"content": None, "sampled": fields["model"], "computation": None},
        "vocabulary": None,
        "turns": [turn | {"messages": messages(turn["texts"]), "variables": {}} for turn in fields["turns"]],
    }


def _history(fields: dict[str, Any]) -> History:
    tokens, turns = _tokens(fields["tokens"]), []
    length = len(tokens)
    for turn in reversed(fields["turns"]):
        start, replaced = turn["start"], _tokens(turn["replaced"])
        if type(start) is not int or not 0 <= start <= length:
            raise ValueError(f"a turn starts at token {start} of {length}")
        messages, variables = checked_messages(turn["messages"]), dict(turn["variables"])
        turns.append(Turn(tuple(messages), start, tuple(replaced.tolist()), variables))
        length = start + len(replaced)
    system = None if fields["system"] is None else checked_text("system", fields["system"])
    return History(system, tokens, tuple(reversed(turns)))


def _tokens(values: Any) -> Array:
    if not isinstance(values, list) or not all(type(each) is int and 0 <= each < 2**31 for each in values):
        raise ValueError("a token is not in the vocabulary")
    return np.array(values, np.int32)
