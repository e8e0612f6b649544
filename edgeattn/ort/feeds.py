"""Check what is fed to a stand-in session, and say what is wrong in the model's own terms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op import Array, checks
from edgeattn.ort.present import Present
from edgeattn.program.manifest import ATTENTION_MASK, INPUT_IDS, POSITION_IDS, Manifest, Port

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_NUMBERS = ("float", "double", "bfloat16", "int", "uint", "bool")


class WrongFeed(BadInput):
    """The caller's mistake, which onnxruntime would refuse too or answer with nonsense."""


class FeedChecker:
    def __init__(self, manifest: Manifest, overridable: set[str]) -> None:
        self._manifest = manifest
        self._names = {port.name for port in manifest.inputs}
        self._overridable = overridable
        self._pasts = {name for each in manifest.attentions for name in each.past or ()}
        self._tensors = [(port, dtype) for port in manifest.inputs if (dtype := numpy_type(port.type))]

    def checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Tensors as arrays, but for the handles that a cache can take."""
        if not isinstance(given, Mapping):
            raise BadInput(f"the feeds must be a dict of input names and arrays, not {type(given).__name__}")
        if given.keys() != self._names:
            self._require_names(given)
        feeds = dict(given)
        for port, dtype in self._tensors:
            value = feeds[port.name]
            if type(value) is not Present or port.name not in self._pasts:
                feeds[port.name] = _tensor(port, dtype, value)
        return feeds

    def as_assumed(self, checked: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds, if they are as fusing took them to be."""
        feeds = dict(checked)
        self._require_agreement(feeds)
        for name in self._manifest.binary_inputs:
            if np.count_nonzero(feeds[name]) != np.count_nonzero(feeds[name] == 1):
                of_text = name == ATTENTION_MASK and INPUT_IDS in feeds
                error = WrongFeed if of_text else BadInput
                raise error(f"{name} must hold only 1, for a token, and 0, for padding")
        return feeds

    def explain(self, feeds: Mapping[str, Any], positions: Array | None) -> WrongFeed | None:
        """After onnxruntime has failed: the cause, if it is one of the usual two."""
        limit, ids = self._manifest.context_length, feeds.get(INPUT_IDS)
        if ids is not None and (vocabulary := self._manifest.vocabulary) and (ids >= vocabulary).any():
            return WrongFeed(f"token id {ids.max()} is outside the model's vocabulary of {vocabulary}")
        positions = feeds.get(POSITION_IDS, positions)
        pasts = (feeds[each.past[0]] for each in self._manifest.attentions if each.past and each.present)
        needed = 0 if positions is None else int(positions.max(initial=0)) + 1
        if ids is not None and ids.ndim == 2 and (positions is None or needed <= (limit or 0)):
            needed = np.shape(next(pasts, np.empty((0, 0, 0))))[2] + ids.shape[1]
        if limit is None or needed <= limit:
            return None
        return WrongFeed(f"the context is full at {limit} tokens, and this step needs {needed}: feed fewer")

    def _require_names(self, given: Mapping[str, Any]) -> None:
        needed = (port.name for port in self._manifest.inputs if not port.type.startswith("optional"))
        if missing := [name for name in needed if name not in given]:
            more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            raise BadInput(f"the model needs {', '.join(missing[:3])}{more}: see session.get_inputs()")
        for name in given.keys() - self._names - self._overridable:
            raise BadInput(f"the model has no input {name!r}: see session.get_inputs()")

    def _require_agreement(self, feeds: dict[str, Any]) -> None:
        for each in self._manifest.agreements:
            (name, axis), parts, when = each.size, each.parts, each.when
            if when is not None and bool(feeds[when[0]].any()) != when[1]:
                continue
            sizes = [feeds[part].shape[part_axis] for part, part_axis in parts]
            size = feeds[name].shape[axis]
            if size == sum(sizes):
                continue
            if (name, axis, size) == (POSITION_IDS, 0, 1):  # one row of positions serves a whole batch
                feeds[name] = feeds[name].repeat(sizes[0], axis=0)
            elif name == ATTENTION_MASK and len(parts) == 2:
                raise WrongFeed(
                    f"{name} has {size} columns, but must cover {sizes[0]} past and {sizes[1]} new tokens"
                )
            else:
                other, other_axis = parts[0]
                raise BadInput(
                    f"{name} has the shape {feeds[name].shape} and {other} has {feeds[other].shape}, but the "
                    f"model needs axis {axis} of the first as long as axis {other_axis} of the second"
                )


def numpy_type(spelled: str) -> np.dtype[Any] | None:
    """Of a tensor of numbers that NumPy holds. `spelled` is as in "tensor(float)"."""
    name = spelled.removeprefix("tensor(").removesuffix(")")
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  it teaches NumPy the name
    if not name.startswith(_NUMBERS) or name.startswith(("float8", "float4")) or name.endswith(("t4", "t2")):
        return None
    dtype: np.dtype[Any] = np.dtype(_NUMPY_NAMES.get(name, name))
    return dtype


def _tensor(port: Port, dtype: np.dtype[Any], value: Any) -> Array:
    if type(value) is np.ndarray:
        x = value
    elif isinstance(value, list | tuple):
        try:
            x = np.array(value, dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise BadInput(f"{port.name} is not an array of {dtype}: {error}") from None
    else:
        x = checks.array(port.name, value.numpy() if type(value).__name__ == "OrtValue" else value)
    if x.dtype != dtype:
        raise BadInput(f"{port.name} is {x.dtype}, but the model takes {dtype}: convert it with astype")
    if port.shape:  # onnxruntime takes any shape for a scalar
        fixed = (want for size, want in zip(x.shape, port.shape, strict=False) if want != size)
        if x.ndim != len(port.shape) or any(type(want) is int and want >= 0 for want in fixed):
            raise BadInput(f"{port.name} has the shape {x.shape}, but the model takes {port.shape}")
    return x
