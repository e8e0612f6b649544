"""What a model's folder says about text: its context, stop tokens, generation config and chat template."""

import copy
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from edgeattn import forks
from edgeattn.errors import Error, Unsupported
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.text.chat import Chat
from edgeattn.text.generation_config import GenerationConfig
from edgeattn.text.guide import guide_vocabulary
from edgeattn.text.reading import read_text
from edgeattn.text.template import Template
from edgeattn.text.tokenizer import Tokenizer, read_definition
from edgeattn_models import read_json
from edgeattn_models.context import context_length

T = TypeVar("T")

_log = logging.getLogger("edgeattn")

# A fork waits for a tokenizer that is being built. Its child would find `tokenizers` half imported, or the
# library's own locks held by a thread that it does not have.
_building = forks.lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_building.acquire, after_in_parent=_building.release, after_in_child=_building.release
    )


class TextFiles:
    """The files as they were when it was made, whatever becomes of the folder.

    A fault in one shows when it is needed: token ids need no tokenizer, and raw text no template.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config, genai = self._json("config.json"), self._json("genai_config.json")
        self._configs = (_section(genai, "model"), _section(self.config, "text_config"), self.config)
        self.generation = self._read_generation_config(genai)

        tokenizer_config = _now(self._read_tokenizer_config)
        self._named_tokens = _now(lambda: _named_tokens(tokenizer_config()))
        self._template = _now(lambda: self._read_template(tokenizer_config))
        self._tokenizer: Tokenizer | Callable[[], bytes]
        self._tokenizer = _now(lambda: read_definition(folder / "tokenizer.json"))
        self._chat: Chat | None = None
        self._guide_vocabulary: object = None

    @property
    def context_length(self) -> int | None:
        return context_length(self._configs)

    @property
    def tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer, Tokenizer):
            return self._tokenizer
        with _building:
            if callable(self._tokenizer):
                self._tokenizer = Tokenizer(self._folder / "tokenizer.json", self._tokenizer())
            return self._tokenizer

    def check(self) -> None:
        """Parse now what there is, so that a broken file shows."""
        if not (self._folder / "tokenizer.json").exists():
            _log.warning(f"{self._folder} has no tokenizer.json, so the model will take only token ids")
        else:
            self.stop_tokens(raw=not self.has_template)
            self.generation.defaults({}, MAX_TOKENS)

    def read_ahead(self) -> None:
        """Build the tokenizer on another core, while the weights load. A failure shows when it is used."""

        def build() -> None:
            with suppress(Error, MemoryError):
                self.tokenizer.compress()

        with suppress(RuntimeError):  # no thread to be had
            threading.Thread(target=build).start()

    @property
    def has_template(self) -> bool:
        return self._template() is not None

    @property
    def chat(self) -> Chat:
        if self._chat is None:  # before Python 3.12, `cached_property` has a lock that a fork can leave held
            tokenizer, source = self.tokenizer, self._template()
            if source is None:
                raise Unsupported(
                    f"{self._folder} has no chat template, which messages need: "
                    "use an instruction-tuned model, or give one string to continue"
                )
            self._chat = Chat(tokenizer, Template(source, self._named_tokens()))
        return self._chat

    @property
    def guide_vocabulary(self) -> object:
        with _building:
            if self._guide_vocabulary is None:
                controls = self.chat.controls if self.has_template else set(self.tokenizer.special.values())
                stops = self.stop_tokens(raw=not self.has_template)
                self._guide_vocabulary = guide_vocabulary(self.tokenizer, controls, stops)
            return self._guide_vocabulary

    def stop_tokens(self, *, raw: bool) -> set[int]:
        found = [
            self.tokenizer.token(self._named_tokens().get("eos_token", "")),
            *self.generation.stop_tokens,
        ]
        for config in self._configs:
            ends = config.get("eos_token_id")
            found += ends if isinstance(ends, list) else [ends]
        if not raw:
            found.append(self.chat.end_of_turn)
        return {token for token in found if type(token) is int}

    def _read_generation_config(self, genai: dict[str, Any]) -> GenerationConfig:
        """Only one file counts. Models from before generation_config.json keep its fields in config.json."""
        if (path := self._folder / "generation_config.json").exists():
            fields = read_json(path)
        elif fields := _section(genai, "search"):
            path = self._folder / "genai_config.json"
        else:
            path, fields = self._folder / "config.json", self.config
        return GenerationConfig(path, fields, self.context_length)

    def _read_tokenizer_config(self) -> dict[str, Any]:
        given = {
            key: value for key, value in self._json("tokenizer_config.json").items() if value is not None
        }
        return self._json("special_tokens_map.json") | given

    def _read_template(self, tokenizer_config: Callable[[], dict[str, Any]]) -> str | None:
        if (path := self._folder / "chat_template.jinja").exists():
            return read_text(path) or None
        found = tokenizer_config().get("chat_template") or self._json("chat_template.json").get(
            "chat_template"
        )
        if isinstance(found, list):
            found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
        if isinstance(found, dict):
            found = found.get("default")
        return found if isinstance(found, str) else None

    def _json(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_json(path) if path.exists() else {}


def _now(read: Callable[[], T]) -> Callable[[], T]:
    """Read at once. What comes back gives the result, or raises the error."""
    try:
        result = read()
    except Error as error:
        failure = copy.copy(error)  # without its traceback, which holds the caller's frames

        def fail() -> T:
            raise copy.copy(failure)

        return fail
    return lambda: result


def _named_tokens(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    entries = tokenizer_config | _section(tokenizer_config, "extra_special_tokens")
    texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in entries.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    return section if isinstance(section, dict) else {}
