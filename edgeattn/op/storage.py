"""The types in which a cache holds keys and values, and how they differ."""

from typing import Literal, NamedTuple, TypeAlias

Element: TypeAlias = Literal["int8", "float16", "float32"]
KV: TypeAlias = Literal["int8", "int4", "float16", "float32"]


class Storage(NamedTuple):
    element: Element
    """Of the pages that tokens are appended to."""
    quantized: bool = False
    """Tokens have scales, and outlier keys need smoothing."""
    ages: bool = False
    """Between steps, all pages but the first and latest move into 4 bits. All hold their tokens rotated."""


STORAGE: dict[KV, Storage] = {
    "int8": Storage("int8", quantized=True),
    "int4": Storage("int8", quantized=True, ages=True),
    "float16": Storage("float16"),
    "float32": Storage("float32"),
}
KV_TYPES = tuple(STORAGE)
ELEMENTS = tuple(dict.fromkeys(each.element for each in STORAGE.values()))
DEFAULT_KV: KV = "int8"
