"""onnxruntime's I/O binding for the stand-in session: inputs and outputs in the caller's own memory."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from edgeattn.errors import BadInput, Unsupported
from edgeattn.op import Array


class IOBinding:
    """Has the methods of onnxruntime's, for the host's memory. Made by `InferenceSession.io_binding`."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Array | None] = {}
        """None for one that the session allocates."""
        self._results: list[Array] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_host(name, device_type)
        self.inputs[name] = _at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = _inside(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_host(name, device_type)
        if buffer_ptr is None:
            self.outputs[name] = None
        elif element_type is None or shape is None:
            raise BadInput(f"{name} is bound to memory, so it needs an element_type and a shape too")
        else:
            self.outputs[name] = _at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self.outputs[name] = _inside(name, ortvalue)

    def get_outputs(self) -> list[Any]:
        """The last run's, as OrtValues, in the order in which they were bound."""
        from onnxruntime import OrtValue

        return [OrtValue.ortvalue_from_numpy(each) for each in self._results]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [each.copy() for each in self._results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """The host's memory is always up to date."""

    synchronize_outputs = synchronize_inputs

    def deliver(self, results: Sequence[Array]) -> None:
        """Put a run's results, one for each of `outputs`, where they are bound."""
        self._results = []
        for (name, buffer), result in zip(self.outputs.items(), results, strict=True):
            if buffer is not None and buffer is not result:
                if (buffer.dtype, buffer.shape) != (result.dtype, result.shape):
                    raise BadInput(
                        f"{name} is bound to {buffer.dtype} {buffer.shape}, but the model gives "
                        f"{result.dtype} {result.shape}: bind it anew"
                    )
                buffer[...] = result
            self._results.append(result if buffer is None else buffer)


def _require_host(name: str, device: str) -> None:
    if device != "cpu":
        raise Unsupported(f"{name} is bound to the device {device!r}: edgeattn binds only to 'cpu'")


def _at(address: int, element_type: Any, shape: Sequence[int], owner: object = None) -> Array:
    """An array over that memory. The type is NumPy's, or a number of ONNX's."""
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        element_type = tensor_dtype_to_np_dtype(element_type)
    dtype, count = np.dtype(element_type), math.prod(shape)
    if min(shape, default=0) < 0 or (count and not address):
        raise BadInput(f"there can be no tensor of the shape {tuple(shape)} at the address {address}")
    if not count:
        return np.empty(shape, dtype)
    memory = {"data": (address, False), "shape": (count * dtype.itemsize,), "typestr": "|u1", "version": 3}
    raw: Array = np.asarray(SimpleNamespace(__array_interface__=memory, owner=owner))
    return np.ndarray(shape, dtype, raw.data)


def _inside(name: str, value: Any) -> Array:
    _require_host(name, value.device_name())
    return _at(value.data_ptr(), value.element_type(), value.shape(), value)
