"""What a model's folder says about text: its context, stop tokens, sampling defaults and chat template."""

import logging
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from edgeattn.errors import Error, Unsupported
from edgeattn.text.chat import Chat
from edgeattn.text.reading import read_text
from edgeattn.text.template import Template
from edgeattn.text.tokenizer import Tokenizer
from edgeattn_models import read_json
from edgeattn_models.context import context_length

_log = logging.getLogger("edgeattn")
_SAMPLING = ("temperature", "top_k", "top_p")


class TextFiles:
    """Each file is read when it is first needed: token ids need no tokenizer, and raw text no template."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer: Tokenizer | None = None
        self._loading = threading.Lock()
        self.config, genai = self._json("config.json"), self._json("genai_config.json")
        self._generation = self._json("generation_config.json") or _section(genai, "search")
        self._configs = (_section(genai, "model"), _section(self.config, "text_config"), self.config)

    @property
    def context_length(self) -> int | None:
        return context_length(self._configs)

    @property
    def sampling(self) -> dict[str, Any]:
        """What the model's makers suggest."""
        given = {key: value for key, value in self._generation.items() if value is not None}
        if given.get("do_sample"):
            return {"temperature": 1.0} | _only(given, *_SAMPLING, "repetition_penalty")
        return _only(given, "repetition_penalty")

    @property
    def tokenizer(self) -> Tokenizer:
        with self._loading:
            if self._tokenizer is None:
                self._tokenizer = Tokenizer(self._folder / "tokenizer.json")
            return self._tokenizer

    def check(self) -> None:
        """Read now what there is, so that a broken file shows."""
        if not (self._folder / "tokenizer.json").exists():
            _log.warning(f"{self._folder} has no tokenizer.json, so the model will take only token ids")
        else:
            self.stop_tokens(raw=not self.has_template)

    def read_ahead(self) -> None:
        """Load the tokenizer on another core, while the weights load. A failure shows when it is used."""

        def read() -> None:
            with suppress(Error, MemoryError):
                _ = self.tokenizer

        with suppress(RuntimeError):  # no thread to be had
            threading.Thread(target=read).start()

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @cached_property
    def chat(self) -> Chat:
        tokenizer = self.tokenizer
        if self._template is None:
            raise Unsupported(
                f"{self._folder} has no chat template, which messages need: "
                "use an instruction-tuned model, or give one string to continue"
            )
        return Chat(tokenizer, Template(self._template, self._named_tokens))

    def stop_tokens(self, *, raw: bool) -> set[int]:
        found = [self.tokenizer.token(self._named_tokens.get("eos_token", ""))]
        for config in (self._generation, *self._configs):
            ends = config.get("eos_token_id")
            found += ends if isinstance(ends, list) else [ends]
        if not raw:
            found.append(self.chat.end_of_turn)
        return {token for token in found if type(token) is int}

    @cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        given = {
            key: value for key, value in self._json("tokenizer_config.json").items() if value is not None
        }
        return self._json("special_tokens_map.json") | given

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        entries = self._tokenizer_config | _section(self._tokenizer_config, "extra_special_tokens")
        texts = {
            key: each.get("content") if isinstance(each, dict) else each for key, each in entries.items()
        }
        return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}

    @cached_property
    def _template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").exists():
            return read_text(path) or None
        found = self._tokenizer_config.get("chat_template") or self._json("chat_template.json").get(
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


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key)
    return section if isinstance(section, dict) else {}


def _only(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}
