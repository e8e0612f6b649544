"""How likely the model found each token, before any penalty, grammar or temperature."""

from dataclasses import dataclass

import numpy as np

from edgeattn.op import Array
from edgeattn.text.tokenizer import Tokenizer

MAX_ALTERNATIVES = 20


@dataclass(frozen=True)
class Logprob:
    token: int
    bytes: bytes
    """Its text in UTF-8, which may be part of a character."""
    logprob: float
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens at its place, in order."""

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


def logprob(tokenizer: Tokenizer, alternatives: int, logits: Array, token: int) -> Logprob:
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))

    def of(token: int, *top: Logprob) -> Logprob:
        return Logprob(token, tokenizer.token_bytes(token), float(shifted[token]) - total, top)

    count = min(alternatives, len(logits))
    likeliest = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    return of(token, *map(of, sorted(likeliest, key=lambda each: (-shifted[each], each))))
