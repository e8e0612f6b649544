"""A model's tokenizer.json, on tokenizers 0.22 to 1.x."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput, Unsupported
from edgeattn.plugin.mapping import trim_heap
from edgeattn.text.reading import read_text
from edgeattn_models.formats import check_file

_MAX_FILE_BYTES = 256 * 2**20


class Tokenizer:
    def __init__(self, path: Path, definition: str | None = None) -> None:
        if not path.exists():
            raise Unsupported(
                f"{path.parent} has no {path.name}, which text needs: copy it there from the original model, "
                "or pass token ids to conversation.feed"
            )
        self._path = path
        self._tokenizer = _compile(path, definition or self._read())
        trim_heap()
        added = getattr(self._tokenizer, "added_tokens", None) or self._tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        """What is matched in the text before it is split."""
        self.special = {token.content for token in added.values() if token.special}

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds what the model expects around plain text, such as a first token."""
        try:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=framed).ids
        except Exception as error:  # the library raises nothing narrower
            raise BadInput(f"{self._path} cannot encode this text: {error}") from None
        return ids

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens."""
        text: str = self._tokenizer.decode(tokens)
        return text

    def token(self, text: str) -> int | None:
        number: int | None = self._tokenizer.token_to_id(text)
        return number

    def renamed(self, names: Mapping[str, str]) -> "Tokenizer":
        """A tokenizer with the same ids, in which these tokens answer to their new names alone."""
        definition = json.loads(self._read())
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
        return Tokenizer(self._path, json.dumps(definition))

    def _read(self) -> str:
        return read_text(check_file(self._path), limit=_MAX_FILE_BYTES)


class Detokenizer:
    """Text from tokens as they come, in whole characters.

    What a token adds can depend on those before it (a leading space, the bytes of one character),
    so each is decoded behind the last piece that was given out.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._before, self._waiting = list(before), list[int]()

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if not text or text.endswith("\ufffd"):
            return ""
        self._before, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        """What is held back. It ends in U+FFFD where a character is not whole."""
        known, text = self._decode(self._before), self._decode(self._before + self._waiting)
        return text[len(known) :] if text.startswith(known) else self._decode(self._waiting)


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
