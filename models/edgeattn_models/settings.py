"""Values from a config file, checked as they are read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeattn.errors import BadInput

_LARGEST = 3e38  # what float32 holds


@dataclass(frozen=True)
class JsonObject:
    """A JSON object. A key that is null counts as absent."""

    values: dict[str, Any]
    path: Path

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 1 << 30) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(key, f"a whole number from {least} to {most}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            raise self.error(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != count or not all(map(_is_positive, values)):
            raise self.error(key, f"a list of {count} positive numbers")
        return values

    def optional(self, key: str) -> float | None:
        return self.number(key) if self.values.get(key) else None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.error(key, "true or false")
        return bool(value)

    def section(self, key: str) -> "JsonObject":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "an object")
        return JsonObject(value, self.path)

    def with_values(self, values: dict[str, Any]) -> "JsonObject":
        return JsonObject(self.values | values, self.path)

    def error(self, key: str, wanted: str) -> BadInput:
        found = f"{key} = {self.values[key]!r:.60}" if key in self.values else f"no {key}"
        return BadInput(f"{self.path} has {found}: set it to {wanted}")

    def _get(self, key: str, default: Any) -> Any:
        value = self.values.get(key)
        return default if value is None else value


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < _LARGEST
