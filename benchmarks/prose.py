"""Real text to measure on, and how far two models' predictions of it lie apart."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

_TOPICS = ("objects", "types", "execmodel", "specialnames", "compound", "calls")


def prose(folder: Path, tokens: int, text: Path | None = None) -> list[int]:
    """The start of a file, or of the Python language reference's data model, which comes with Python."""
    words = text.read_text("utf-8-sig") if text else " ".join(topics[topic] for topic in _TOPICS)
    return encode(folder, " ".join(words.split()))[:tokens]


def long_prose(folder: Path, tokens: int) -> list[int]:
    """The same reference with no paragraph twice: a repeat would reward whichever window holds both."""
    paragraphs = (" ".join(each.split()) for topic in _TOPICS for each in topics[topic].split("\n\n"))
    ids = encode(folder, "\n\n".join(dict.fromkeys(paragraphs)))
    assert len(ids) >= tokens
    return ids[:tokens]


def encode(folder: Path, text: str) -> list[int]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return list(tokenizer.encode(text).ids)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    logits = logits - logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def divergence(exact: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Of logits (tokens, vocab): the mean KL, and how often the top token is the same."""
    pairs = (
        (log_softmax(a.astype(float)), log_softmax(b.astype(float)))
        for a, b in zip(exact, other, strict=True)
    )
    kl = np.mean([np.exp(a) @ (a - b) for a, b in pairs])
    return float(kl), float(np.mean(exact.argmax(axis=-1) == other.argmax(axis=-1)))
