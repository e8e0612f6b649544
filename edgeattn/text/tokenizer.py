"""A model's tokenizer.json, on tokenizers 0.22 to 1.x."""

import json
import re
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput, Unsupported
from edgeattn.plugin.mapping import trim_heap
from edgeattn.text.reading import decoded, read_bytes
from edgeattn_models.formats import check_file

_MAX_FILE_BYTES = 256 * 2**20
_WORTH_COMPRESSING = 4 * 2**20
_BROKEN = "\ufffd"
_LONG_TEXT = 2**14  # characters, which take about as long as a step of a model
_SHORT_CONTEXT = 16  # tokens
# A byte-level vocabulary spells a printable byte as itself, and the others with the letters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


def read_definition(path: Path) -> bytes:
    if not path.exists():
        raise Unsupported(
            f"{path.parent} has no {path.name}, which text needs: copy it there from the original model, "
            "or pass token ids to conversation.feed"
        )
    return read_bytes(check_file(path), _MAX_FILE_BYTES)


def rename_tokens(definition: Any, names: Mapping[str, str]) -> None:
    """In place. They keep their ids, and no text spells them any more but their new names."""
    definition["post_processor"] = None
    for token in definition["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    # A token that is in the vocabulary too could still be spelled from its pieces.
    model = definition["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])]


class Tokenizer:
    def __init__(self, path: Path, definition: bytes) -> None:
        """`definition` is what the file held. `path` only names it in errors."""
        self._path = path
        self._definition: Callable[[], bytes] = lambda: definition
        self._tokenizer = _compile(path, decoded(definition, str(path)))
        trim_heap()
        added = getattr(self._tokenizer, "added_tokens", None) or self._tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        """What is matched in the text before it is split."""
        self.special: dict[int, str] = {
            number: each.content for number, each in added.items() if each.special
        }

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds what the model expects around plain text, such as a BOS, unless the text has it."""
        ids = self._ids(text, framed)
        if framed and ids[: 2 * len(bos := self.bos)] == 2 * bos:
            return ids[len(bos) :]
        return ids

    @property
    def bos(self) -> list[int]:
        """The tokens that the model expects before plain text."""
        plain = self._ids("0", False)
        return list(takewhile(lambda token: token not in plain, self._ids("0", True)))

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens."""
        text: str = self._tokenizer.decode(tokens)
        return text

    def spell(self, tokens: Sequence[int]) -> str:
        """With special tokens."""
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return text

    def token(self, text: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(text)
        return number

    def token_bytes(self, token: int) -> bytes:
        """What it adds to a text, which may be part of a character. Nothing for an unused id."""
        lead = self.encode("0")
        text = self.spell([*lead, token])[len(self.spell(lead)) :]
        piece = self._tokenizer.id_to_token(token) or ""
        if _BROKEN not in text or _BROKEN in piece:
            return text.encode()
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        return bytes(_BYTE_OF_LETTER.get(letter, ord("?")) for letter in piece)

    def definition(self) -> Any:
        return json.loads(self._definition())

    def renamed(self, names: Mapping[str, str]) -> "Tokenizer":
        """A tokenizer with the same ids, in which these tokens answer to their new names alone."""
        rename_tokens(definition := self.definition(), names)
        return Tokenizer(self._path, json.dumps(definition).encode()).compress()

    def compress(self) -> "Tokenizer":
        """Shrink the definition, which may be tens of MB, and which is seldom needed again."""
        if len(definition := self._definition()) > _WORTH_COMPRESSING:
            self._definition = partial(zlib.decompress, zlib.compress(definition, 1))
        return self

    def _ids(self, text: str, framed: bool) -> list[int]:
        try:
            if len(text) < _LONG_TEXT:
                encoding = self._tokenizer.encode(text, add_special_tokens=framed)
            else:  # before tokenizers 1.0 only a batch releases the GIL, so that other answers go on
                (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=framed)
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"{self._path} cannot encode this text: {error}") from None
        ids: list[int] = encoding.ids
        return ids


class Detokenizer:
    """Text from tokens as they come, in whole characters.

    What a token adds can depend on those before it (a leading space, the bytes of one character), so each
    is decoded behind some context. That must start with a whole character: a byte-fallback decoder turns
    a whole run of bytes into U+FFFD if any part of it is not UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), shown: Collection[str] = ()) -> None:
        """The text goes on from that of `before`. Of the special tokens, it has only those `shown`."""
        self.tokenizer, self._decode = tokenizer, tokenizer.spell
        self.hidden = {number: text for number, text in tokenizer.special.items() if text not in shown}
        self._waiting: list[int] = []
        self._set_context([token for token in before if token not in self.hidden])

    def add(self, token: int) -> str:
        if token in self.hidden:
            return ""
        self._waiting.append(token)
        text = self.rest()
        if not text or text.endswith(_BROKEN):
            return ""
        self._set_context(self._context + self._waiting)
        self._waiting = []
        return text

    def rest(self) -> str:
        """What is held back. It ends in U+FFFD where a character is not whole."""
        text = self._decode(self._context + self._waiting)
        return text[len(self._known) :] if text.startswith(self._known) else self._decode(self._waiting)

    def _set_context(self, tokens: list[int]) -> None:
        """The shortest end of `tokens` that starts with a whole character, or all if no short one does."""
        for length in (*range(1, min(len(tokens), _SHORT_CONTEXT)), len(tokens)):
            self._context = tokens[-length:]
            self._known = self._decode(self._context)
            if self._known[:1] not in ("", _BROKEN):
                return


def _compile(path: Path, definition: str) -> Any:
    import tokenizers

    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
        if hasattr(tokenizer, "compile"):
            tokenizer.padding = tokenizer.truncation = None
            return tokenizer.compile()
        tokenizer.no_padding()
        tokenizer.no_truncation()
    except Exception as error:  # the library raises nothing narrower
        cause = " ".join(str(error).split())[:200]
        raise BadInput(f"{path} is not a usable tokenizer ({cause}): download it again") from None
    return tokenizer
