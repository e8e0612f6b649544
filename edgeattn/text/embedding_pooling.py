"""From a text's rows to its vector, by the modules that sentence-transformers' modules.json lists."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edgeattn.errors import BadInput, Unsupported
from edgeattn.op import Array
from edgeattn.program.ops import FUNCTIONS
from edgeattn_models import read_json
from edgeattn_models.embedding_files import MODULES, read_modules
from edgeattn_models.formats import check_file, safetensors_error, tensor_spans
from edgeattn_models.settings import JsonObject

_log = logging.getLogger("edgeattn")

# Each takes (tokens, features), and the position of the first of them.
_MODES: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda rows, first: rows[0],
    "max": lambda rows, first: rows.max(axis=0),
    "mean": lambda rows, first: rows.mean(axis=0),
    "mean_sqrt_len_tokens": lambda rows, first: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, first: np.average(rows, 0, np.arange(len(rows)) + first + 1),
    "lasttoken": lambda rows, first: rows[-1],
}
# Older configs have a flag for each mode, and join the results in this order.
_FLAGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": "<u2"}


class Pooling:
    """`features` is the width of the encoder's output. If that `is_pooled` already, nothing is left to do."""

    def __init__(self, folder: Path, features: int, *, is_pooled: bool) -> None:
        self.size, self._modes, self._counts_prompt = features, ["mean"], True
        self._steps: list[Callable[[Array], Array]] = []
        if is_pooled:
            return
        if not (folder / MODULES).exists():
            _log.warning(
                f"{folder} has no {MODULES}, so a vector is the mean of the tokens, normalised: "
                "if the model wants another pooling, name its sentence-transformers original"
            )
            self._steps.append(_normalized)
            return
        pooling, *others = read_modules(folder / MODULES)
        config = _config(folder / pooling.folder)
        self._modes, self._counts_prompt = _read_modes(config), config.flag("include_prompt", True)
        self.size *= len(self._modes)
        for kind, place in others:
            if kind == "Dense":
                self._steps.append(dense := Dense(folder / place, self.size))
                self.size = dense.outputs
            elif kind == "Normalize":
                self._steps.append(_normalized)

    def __call__(self, output: Array, prompt_tokens: int) -> Array:
        """`output` is one text's, whose first `prompt_tokens` belong to the prompt."""
        if output.ndim == 1:
            return output
        first = 0 if self._counts_prompt else min(prompt_tokens, len(output) - 1)
        rows = output[first:].astype(np.float64)
        vector = np.concatenate([_MODES[mode](rows, first) for mode in self._modes])
        for step in self._steps:
            vector = step(vector)
        return vector


class Dense:
    """activation(weight @ x + bias), and if the config says so, plus x or a projection of it."""

    def __init__(self, folder: Path, inputs: int) -> None:
        config, self._path = _config(folder), check_file(folder / "model.safetensors")
        for key in ("module_input_name", "module_output_name"):
            if config.values.get(key) not in (None, "sentence_embedding"):
                raise Unsupported(
                    f"{config.path} has {key}, and edgeattn applies Dense only to a text's vector"
                )
        name = str(config.values.get("activation_function", "torch.nn.Tanh"))
        if not name.startswith("torch.") or name.rpartition(".")[2] not in _ACTIVATIONS:
            raise config.error("activation_function", f"torch.nn's {', '.join(_ACTIVATIONS)}")
        self._activation = FUNCTIONS[name.rpartition(".")[2].lower()]
        self.outputs = outputs = config.count("out_features")
        self._weight = self._tensor("linear.weight", outputs, inputs)
        self._bias = self._tensor("linear.bias", outputs) if config.flag("bias", True) else 0
        self._has_residual = config.flag("use_residual")
        projects = self._has_residual and inputs != outputs
        self._projection = self._tensor("residual.weight", outputs, inputs) if projects else None

    def __call__(self, x: Array) -> Array:
        x = x.astype(np.float32)
        result = self._activation(self._weight @ x + self._bias)
        if self._has_residual:
            result = result + (x if self._projection is None else self._projection @ x)
        return result

    def _tensor(self, name: str, *shape: int) -> Array:
        """A phone has neither safetensors nor ml_dtypes."""
        with self._path.open("rb") as stream:
            span = next((each for each in tensor_spans(stream, self._path) if each.name == name), None)
            if span is None or span.shape != [*shape] or str(span.dtype) not in _FLOATS:
                raise BadInput(
                    f"{self._path} has no float tensor {name} of the shape {[*shape]}: "
                    "check that it belongs to this model"
                )
            stream.seek(span.start)
            try:
                values = np.frombuffer(stream.read(span.end - span.start), _FLOATS[span.dtype]).reshape(shape)
            except ValueError as error:
                raise safetensors_error(self._path, error) from None
        if span.dtype == "BF16":  # the upper half of a float32
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


def _config(folder: Path) -> JsonObject:
    return JsonObject(read_json(folder / "config.json"), folder / "config.json")


def _read_modes(config: JsonObject) -> list[str]:
    given = config.values.get("pooling_mode")
    if given is None:
        flags = zip(_MODES, _FLAGS, strict=True)
        return [mode for mode, flag in flags if config.flag(f"pooling_mode_{flag}")] or ["mean"]
    modes = given if isinstance(given, list) else [given]
    if not modes or any(mode not in [*_MODES] for mode in modes):
        raise config.error("pooling_mode", f"one or several of {', '.join(_MODES)}")
    return modes


def _normalized(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
