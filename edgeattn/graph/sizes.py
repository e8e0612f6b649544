"""Sizes that are known only when a graph runs, as polynomials: `2 * batch * (past + tokens)`.

Every symbol stands for a whole number that is not negative. What has no symbol left is a plain int.
"""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

Term: TypeAlias = tuple[str, ...]
"""A product of symbols, sorted."""

_MAX_TERMS, _MAX_DEGREE = 32, 8


class Poly:
    """Arithmetic raises OverflowError once a result is more complex than any real shape."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[Term, int]) -> None:
        self.terms = terms

    def __add__(self, other: "Size") -> "Size":
        return _sum([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: "Size") -> "Size":
        pairs = terms_of(other).items()
        return _sum((tuple(sorted(s + t)), a * b) for s, a in self.terms.items() for t, b in pairs)

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        products = ("*".join(term if a == 1 and term else (str(a), *term)) for term, a in self.terms.items())
        return " + ".join(sorted(products))


Size: TypeAlias = int | Poly


def symbol(name: str) -> Poly:
    return Poly({(name,): 1})


def terms_of(size: Size) -> Mapping[Term, int]:
    return size.terms if isinstance(size, Poly) else {(): size} if size else {}


def symbols_of(size: Size) -> set[str]:
    return {name for term in terms_of(size) for name in term}


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def linear(size: Size, name: str) -> Size:
    """What the symbol `name` is multiplied by, in the terms that have it once."""
    terms = terms_of(size).items()
    return _sum((tuple(n for n in term if n != name), a) for term, a in terms if term.count(name) == 1)


def at_least(a: Size, b: Size) -> bool:
    """Whether a >= b for certain."""
    return all(factor >= 0 for factor in terms_of(a - b).values())


def divide(a: Size, b: Size) -> Size | None:
    """a / b, if that is whole for certain."""
    if b == 0:
        return None
    lead, by = _leading(b)
    quotient: Size = 0
    for _ in range(_MAX_TERMS):
        if a == 0:
            return quotient
        term, factor = _leading(a)
        if factor % by or any(term.count(name) < lead.count(name) for name in lead):
            return None
        rest = list(term)
        for name in lead:
            rest.remove(name)
        part = _sum([(tuple(rest), factor // by)])
        quotient, a = quotient + part, a - part * b
    return None


def _leading(size: Size) -> tuple[Term, int]:
    return max(terms_of(size).items(), key=lambda item: (len(item[0]), item[0]))


def _sum(items: Iterable[tuple[Term, int]]) -> Size:
    terms: dict[Term, int] = {}
    for term, factor in items:
        terms[term] = terms.get(term, 0) + factor
    terms = {term: factor for term, factor in terms.items() if factor}
    if len(terms) > _MAX_TERMS or any(len(t) > _MAX_DEGREE or abs(a) >> 64 for t, a in terms.items()):
        raise OverflowError
    return Poly(terms) if any(terms) else terms.get((), 0)
