"""Read JSON as the dataclasses that were written to it, holding every field to its annotation."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal


def parse(kind: Any, data: Any) -> Any:
    """`data` as the annotation `kind`. Raises ValueError, TypeError or KeyError if it is not one."""
    if type(data) is kind or (kind is float and type(data) is int):
        return data
    if isinstance(data, dict) and (fields := _fields(kind)):
        return kind(**{name: parse(fields[name].type, value) for name, value in data.items()})
    origin, parts = _taken_apart(kind)
    if origin in (types.UnionType, typing.Union):
        return parse(_member(parts, data), data)
    if origin is tuple and isinstance(data, list):
        parts = parts[:1] * len(data) if parts[-1] is ... else parts
        return tuple(parse(*pair) for pair in zip(parts, data, strict=True))
    if origin is dict and isinstance(data, dict):
        return {name: parse(parts[1], value) for name, value in data.items()}
    if origin is Literal and data in parts:
        return data
    raise ValueError(f"{data!r:.40} is out of place")


def _member(union: tuple[Any, ...], data: Any) -> Any:
    """Dataclasses in one union tell themselves apart by a field `op`."""
    if type(data) in union:
        return type(data)
    for kind in union if isinstance(data, dict) else ():
        if (fields := _fields(kind)) and ("op" not in fields or fields["op"].default == data["op"]):
            return kind
    return union[0]


@functools.cache
def _taken_apart(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@functools.cache
def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {each.name: each for each in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
