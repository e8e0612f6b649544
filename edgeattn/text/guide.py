"""Hold an answer to a grammar, token by token, with llguidance."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from edgeattn.errors import BadInput, Unsupported
from edgeattn.op import Array
from edgeattn.text.tokenizer import Tokenizer, rename_tokens

_DEAD_END = "NoExtensionBias"  # llguidance's word for it


class Guide:
    """For one answer. It must be told of each token that is drawn."""

    def __init__(self, vocabulary: Any, grammar: str, stop_tokens: Collection[int], about: str) -> None:
        """`vocabulary` is from `guide_vocabulary`. `about` is the option that errors blame."""
        library = _library()
        limits = library.LLParserLimits(verbose_errors=False)
        self._matcher = library.LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        self._vocabulary, self._size, self._about = vocabulary, vocabulary.vocab_size, about
        self._stop_tokens = stop_tokens
        self._allowed(self._size)

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        if not self._matcher.is_stopped():
            return False
        if not self._matcher.is_accepting():
            raise self._error()
        return True

    def allows(self, token: int) -> bool:
        """Far cheaper than `masked`, and a model that knows the format seldom draws a wrong token."""
        if token in self._stop_tokens and self._matcher.is_accepting():
            return True
        return (
            token < self._size
            and bool(self._vocabulary.decode_bytes([token]))
            and self._matcher.validate_tokens([token]) == 1
        )

    def masked(self, logits: Array) -> Array:
        return np.where(self._allowed(len(logits)), logits, np.float32(-np.inf))

    def add(self, token: int) -> None:
        if token not in self._stop_tokens and not self._matcher.consume_token(token):
            raise self._error()

    def follow(self, tokens: Sequence[int]) -> None:
        """The answer goes on from these."""
        if self._matcher.try_consume_tokens(tokens) < len(tokens):
            raise BadInput(f"the last message is no start of what {self._about} asks for", about=self._about)

    def _allowed(self, size: int) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        allowed[[each for each in self._stop_tokens if each < size]] |= self._matcher.is_accepting()
        if self._matcher.is_error() or not allowed.any():
            raise self._error()
        return allowed

    def _error(self) -> BadInput:
        text = self._matcher.get_error()
        cause = text.partition("\n")[0].rpartition("JSON schema: ")[2].removeprefix(_DEAD_END)
        if pattern := re.search(r"regex parse error:\n *(.*)\n.*\nerror: (.*)", text):
            cause = f"the pattern {pattern[1]:.60}: {pattern[2]}"
        return BadInput(
            f"{self._about} cannot be enforced ({cause[:200] or 'no text fits it'}): simplify the schema",
            about=self._about,
        )


def guide_vocabulary(tokenizer: Tokenizer, controls: Collection[str], stop_tokens: Collection[int]) -> Any:
    """It takes a second or two, and serves every answer of a model."""
    library, definition = _library(), tokenizer.definition()
    # llguidance keeps every added token out of text. Gemma's line ends and runs of spaces are among them.
    pieces = definition["model"]["vocab"]
    definition["added_tokens"] = [
        each
        for each in definition["added_tokens"]
        if each["content"] in controls or not (isinstance(pieces, dict) and each["content"] in pieces)
    ]
    # It also encodes what a schema dictates, where the string "<s>" must not become the token <s>.
    secret = secrets.token_hex(12)
    rename_tokens(definition, {x["content"]: f"<{secret}{x['id']}>" for x in definition["added_tokens"]})
    ends = [token for token in stop_tokens if token in tokenizer.added.values()]
    try:
        return library.LLTokenizer(json.dumps(definition), eos_token=ends or None)
    except ValueError as error:
        raise Unsupported(f"schemas cannot be enforced with this model's tokenizer: {error!s:.200}") from None


def _library() -> Any:
    try:
        import llguidance
    except ImportError:
        raise Unsupported(
            "a schema or a required tool needs the llguidance package: pip install 'llguidance>=1.7'"
        ) from None
    return llguidance
