"""From a text to an embedding model's tokens: its prompt, its case, its frame and its length."""

import secrets
from pathlib import Path

from edgeattn import forks
from edgeattn.errors import BadInput, ContextFull
from edgeattn.op.spec import MAX_TOKENS
from edgeattn.text.reading import checked_text
from edgeattn.text.tokenizer import Tokenizer, read_definition
from edgeattn_models import read_json
from edgeattn_models.embedding_files import PROMPTS_CONFIG, TRANSFORMER_CONFIG
from edgeattn_models.encoders import context_of
from edgeattn_models.settings import JsonObject

_CHARACTERS_PER_TOKEN = 16  # a first guess at how much of a long text to read
_RARE_CHARACTER = "\U00013000"  # shows which special token, if any, stands for what the vocabulary lacks
_UNSETTLED = 128  # tokens at the cut through a text, which the rest of their word may change


def optional_config(path: Path) -> JsonObject:
    return JsonObject(read_json(path) if path.exists() else {}, path)


class EmbeddingTokens:
    """`context` and `vocabulary` are the graph's limits, where they are known."""

    def __init__(self, folder: Path, context: int | None = None, vocabulary: int | None = None) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise BadInput(f"{folder} has no {path.name}: save it there with transformers' AutoTokenizer")
        self._tokenizer = tokenizer = Tokenizer(path, read_definition(path)).compress()
        self._before = tokenizer.bos
        self._after = tokenizer.encode("0", framed=True)[len(self._before) + len(tokenizer.encode("0")) :]
        self._unknown = tokenizer.encode(_RARE_CHARACTER)
        self._literal: Tokenizer | None = None
        self._lock, self._vocabulary = forks.lock(), vocabulary or MAX_TOKENS

        own, general = (
            optional_config(folder / name) for name in (TRANSFORMER_CONFIG, "tokenizer_config.json")
        )
        self._lowers, self._keeps_end = (
            own.flag("do_lower_case"),
            general.values.get("truncation_side") == "left",
        )
        # transformers writes 1e30 for no limit.
        wanted = own.optional("max_seq_length") or general.optional("model_max_length")
        limits = (wanted, context, context_of(optional_config(folder / "config.json")), MAX_TOKENS)
        self.limit = int(min(filter(None, limits)))
        self._room = self.limit - len(self._before) - len(self._after)
        if self._room < 1:
            raise BadInput(f"{folder} allows {self.limit} tokens, too few for any text: raise max_seq_length")

        config = optional_config(folder / PROMPTS_CONFIG)
        prompts = config.section("prompts").values
        self.prompts = {
            name: checked_text(f"{name} in {config.path}", x or "") for name, x in prompts.items()
        }
        self._default = config.values.get("default_prompt_name")
        if self._default not in (None, *self.prompts):
            raise config.error("default_prompt_name", "the name of one of its prompts")

    def prompt(self, text: str | None, name: str | None) -> str:
        if text is not None:
            if name is not None:
                raise BadInput("there are two prompts: give `prompt` or `prompt_name`")
            return checked_text("prompt", text)
        if name is not None and name not in [*self.prompts]:
            known = (
                f"choose one of {', '.join(self.prompts)}" if self.prompts else "give its text as `prompt`"
            )
            raise BadInput(f"the model has no prompt named {name!r:.60}: {known}")
        return self.prompts.get(self._default if name is None else name, "")  # type: ignore[arg-type]

    def prompt_tokens(self, prompt: str) -> int:
        """How many of a text's first tokens stand for this prompt."""
        return len(self._before) + len(self._enough(prompt)) if prompt else 0

    def encode(self, text: str, name: str, *, truncate: bool) -> list[int]:
        """`name` is for errors."""
        ids = self._enough(text)
        if len(ids) > self._room:
            if not truncate:
                raise ContextFull(
                    f"{name} has more than the {self.limit} tokens that the model takes: "
                    "split it, or ask for truncation",
                )
            ids = ids[-self._room :] if self._keeps_end else ids[: self._room]
        ids = [*self._before, *ids, *self._after]
        if not ids:
            raise BadInput(f"{name} has no tokens, and this model adds none: leave it out")
        if max(ids) >= self._vocabulary:
            raise BadInput(
                f"{name} has the token {max(ids)}, but the model has only {self._vocabulary}: "
                "check that tokenizer.json belongs to it"
            )
        return ids

    def _enough(self, text: str) -> list[int]:
        """All of its tokens, or more than there is room for. So a book takes no longer than a page."""
        wanted = self._room + _UNSETTLED
        size = wanted * _CHARACTERS_PER_TOKEN
        while len(
            ids := self._ids(text[-size:] if self._keeps_end else text[:size])
        ) <= wanted and size < len(text):
            size *= 4
        return ids

    def _ids(self, text: str) -> list[int]:
        """A special token that the text spells, such as [SEP], stays text."""
        text = text.lower() if self._lowers else text
        ids, special = self._tokenizer.encode(text), self._tokenizer.special
        if all(each in self._unknown and special[each] not in text for each in special.keys() & ids):
            return ids
        with self._lock:
            if self._literal is None:
                names = {each: f"q{secrets.token_hex(12)}" for each in special.values()}
                self._literal = self._tokenizer.renamed(names)
        return self._literal.encode(text)
