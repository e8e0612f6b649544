"""A whole model as a short list of ops, for a backend that can run it on its device.

Every op gives a float32 matrix with a row for each token, and names those that it reads. What depends only
on ids, masks and shapes is left to a small ONNX graph on the host, whose outputs the ops name too.

A `gain` or `bias` is float32, with an element for each column. `residual` names rows that are added last.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from edgeattn.errors import BadInput
from edgeattn.op.spec import Array, AttentionSpec
from edgeattn.program.weights import Files, Matrix, TensorRef

# A few lines of a forged program could ask for any amount of memory, by repeating what the model has.
_MOST_WIDENING = 64  # an op's columns, against those of the widest matrix, input or attention
_MOST_REUSE = 4  # the bytes of all distinct weights, against those of their files
_MAX_WIDTH = 2**30
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_OPERANDS = ("x", "times", "gates", "residual")

MAX_TAPS = 16
MAX_STATE_DIM = 256
"""Of a delta rule's keys and values."""


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(x / 2))


erf = np.vectorize(math.erf, [np.float64])

FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "identity": np.asarray,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}
"""In the order in which kernels number them."""


@dataclass(frozen=True)
class Activation:
    function: str = "identity"
    before: float = 1.0
    after: float = 1.0

    def __call__(self, x: Array) -> Array:
        return self.after * FUNCTIONS[self.function](self.before * x)


@dataclass(frozen=True)
class Input:
    """Rows that the host gives."""

    name: str
    width: int
    op: Literal["input"] = "input"


@dataclass(frozen=True)
class Gather:
    """The rows at the host's `indices`, which count through the sources end to end."""

    sources: tuple[str | Matrix, ...]
    indices: str
    op: Literal["gather"] = "gather"


@dataclass(frozen=True)
class MatMul:
    """activation(x times the matrices + bias), with the matrices' outputs side by side.

    With `epsilon`, x is RMS-normalised first, and multiplied by `gain`.
    If `gated`, there are two matrices, and the result is activation(the first's outputs) * the second's.
    """

    x: str
    matrices: tuple[Matrix, ...]
    epsilon: float | None = None
    gain: TensorRef | None = None
    bias: TensorRef | None = None
    activation: Activation | None = None
    gated: bool = False
    residual: str | None = None
    quantizes_activations: bool = False
    """Whether x may be quantized to int8 before it meets quantized weights: MatMulNBits' accuracy_level 4."""
    op: Literal["matmul"] = "matmul"


@dataclass(frozen=True)
class Norm:
    """Of each `size` columns on their own, up to `columns`. Any others get only the gain and the bias."""

    x: str
    size: int
    columns: int
    epsilon: float
    centered: bool
    """Layer norm, and otherwise RMS norm."""
    gain: TensorRef | None = None
    bias: TensorRef | None = None
    residual: str | None = None
    op: Literal["norm"] = "norm"


@dataclass(frozen=True)
class Elementwise:
    """activation(x) * times * gain + bias."""

    x: str
    activation: Activation | None = None
    times: str | None = None
    gain: TensorRef | None = None
    bias: TensorRef | None = None
    residual: str | None = None
    op: Literal["elementwise"] = "elementwise"


@dataclass(frozen=True)
class Join:
    """Columns side by side. A part is (source, first column, end)."""

    parts: tuple[tuple[str, int, int], ...]
    op: Literal["join"] = "join"


@dataclass(frozen=True)
class Attend:
    """RoPE, the cache's append, and attention. Each row of x has a token's queries, keys and values.

    If `shared`, x has only queries. They attend to what an earlier op of the step left in the same layer.
    """

    x: str
    index: int
    """Among the model's attentions."""
    mask: str | None = None
    angles: tuple[str, str] | None = None
    """The host's cosines and sines."""
    shared: bool = False
    rows: str | None = None
    """If shared: x has only these of the step's rows, each sequence's last. `angles` still have all."""
    op: Literal["attend"] = "attend"


@dataclass(frozen=True)
class Convolve:
    """activation(a causal convolution of each column along its sequence + bias).

    Its state is (taps - 1, columns): the sequence's latest rows of x, the oldest first.
    """

    x: str
    weights: TensorRef
    """float32 (taps, columns). The last tap meets the token's own row."""
    state: int
    """Among the model's recurrent states."""
    bias: TensorRef | None = None
    activation: Activation | None = None
    op: Literal["convolve"] = "convolve"

    @property
    def state_shape(self) -> tuple[int, ...]:
        taps, columns = self.weights.shape
        return taps - 1, columns


@dataclass(frozen=True)
class DeltaRule:
    """Linear attention by the gated delta rule. Each row of x has a token's queries, keys and values.

    A row of `gates` has a for each value head, then b for each. Queries and keys are first divided by
    sqrt(their sum of squares + epsilon), and neighbouring value heads share them. Its state is a matrix
    S (key_dim, value_dim) for each value head, and a token does:

        S *= exp(decay_scale * softplus(a + decay_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = scale * q @ S
    """

    x: str
    gates: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    decay_scale: TensorRef
    decay_bias: TensorRef
    """Both are float32 (value_heads,)."""
    epsilon: float
    scale: float
    state: int
    """Among the model's recurrent states."""
    op: Literal["delta_rule"] = "delta_rule"

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.value_heads, self.key_dim, self.value_dim


Recurrent: TypeAlias = Convolve | DeltaRule
Op: TypeAlias = Input | Gather | MatMul | Norm | Elementwise | Join | Attend | Recurrent


@dataclass(frozen=True)
class Output:
    source: str
    dtype: Literal["float16", "float32"]
    shape: str | None
    """From the host."""


@dataclass(frozen=True)
class Routine:
    ops: dict[str, Op]
    """In the order in which they run."""
    outputs: dict[str, Output]
    host: TensorRef
    """The host's ONNX graph. It also gives those of the model's outputs that are not listed here."""
    sizes: str | None = None
    """From the host: the attentions' (batch, tokens)."""
    when: tuple[str, bool] | None = None
    """Only while this input has this value."""
    tail: TensorRef | None = None
    """An ONNX graph for the host, which pools some of `outputs` into more of the model's."""


@dataclass(frozen=True)
class Program:
    routines: tuple[Routine, ...]
    """One, or for a merged decoder one with a past and one without, over the same weights."""


def operands(op: Op) -> list[str]:
    """The ops that this one reads. The first has as many rows as it has, unless it is a Gather."""
    if isinstance(op, Gather):
        return [each for each in op.sources if isinstance(each, str)]
    if isinstance(op, Join):
        return [source for source, _, _ in op.parts]
    return [name for field in _OPERANDS if (name := getattr(op, field, None))]


def renamed(op: Op, rename: Callable[[str], str]) -> Op:
    """The same op over other operands."""
    if isinstance(op, Gather):
        return replace(op, sources=tuple(rename(x) if isinstance(x, str) else x for x in op.sources))
    if isinstance(op, Join):
        return Join(tuple((rename(source), first, end) for source, first, end in op.parts))
    changes: dict[str, Any] = {field: rename(x) for field in _OPERANDS if (x := getattr(op, field, None))}
    return replace(op, **changes)


def matrices(op: Op) -> Sequence[Matrix]:
    if isinstance(op, Gather):
        return [each for each in op.sources if isinstance(each, Matrix)]
    return op.matrices if isinstance(op, MatMul) else ()


def vectors(op: Op) -> list[TensorRef]:
    fields = ("gain", "bias", "weights", "decay_scale", "decay_bias")
    return [stored for field in fields if (stored := getattr(op, field, None))]


def require_weights(ops: Sequence[Op], files: Files) -> None:
    """Raises BadInput unless they lie within their files. The ops have passed `widths`."""
    used, own = {x for op in ops for x in matrices(op)}, {x for op in ops for x in vectors(op)}
    tensors = own | {x for matrix in used for x in matrix.tensors}
    sizes = {file: files.size(file) for file in {each.file for each in tensors}}
    for each in tensors:
        if not 0 <= each.offset <= sizes[each.file] - each.nbytes:
            where = files.folder / each.file if each.file else "the program's constants"
            raise BadInput(f"the model's program has weights outside {where}: prepare the model again")
    taken = sum(x.nbytes for x in own) + sum(x.outputs * x.inputs * x.format.bits // 8 for x in used)
    if taken > _MOST_REUSE * (there := sum(sizes.values())):
        raise BadInput(
            f"the model's program has {taken} bytes of weights in files of {there}: prepare the model again"
        )


def widths(routine: Routine, specs: Sequence[AttentionSpec]) -> dict[str, int]:
    """The columns of each op. A program comes from a file, so this checks all that kernels will count on."""
    found: dict[str, int] = {}
    widest = 0
    for name, op in routine.ops.items():
        known = getattr(op, "x", None) != "" and all(each in found for each in operands(op))
        width = _checked_width(op, found, specs) if name and known else None
        sizes = [size for each in matrices(op) for size in (each.inputs, each.outputs)]
        widest = max([widest, *sizes, width if width and isinstance(op, Input | Attend) else 0])
        if not width or width > min(_MOST_WIDENING * widest, _MAX_WIDTH):
            raise BadInput(f"the model's program contradicts itself at {name!r}: prepare the model again")
        found[name] = width
    for name in {each.source for each in routine.outputs.values()} - found.keys():
        raise BadInput(f"the model's program lacks its output {name!r}: prepare the model again")
    return found


def width_of(op: Op, known: dict[str, int]) -> int:
    """For any op but Attend."""
    match op:
        case Input():
            return op.width
        case Gather(sources=(source, *_)):
            return known[source] if isinstance(source, str) else source.inputs
        case MatMul():
            return sum(each.outputs for each in op.matrices) // (1 + op.gated)
        case Join():
            return sum(end - first for _, first, end in op.parts)
        case Norm() | Elementwise() | Convolve():
            return known[op.x]
        case DeltaRule():
            return op.value_heads * op.value_dim
    return 0


def _checked_width(op: Op, known: dict[str, int], specs: Sequence[AttentionSpec]) -> int | None:
    def has(vector: TensorRef | None, size: int) -> bool:
        return vector is None or (vector.dtype, vector.shape) == ("float32", (size,))

    width = width_of(op, known)
    match op:
        case Attend() if 0 <= op.index < len(specs):
            spec = specs[op.index]
            width = spec.heads * spec.value_dim
            appended = 0 if op.shared else spec.kv_heads * (spec.head_dim + spec.value_dim)
            right = known[op.x] == spec.heads * spec.head_dim + appended and (op.shared or not op.rows)
        case Convolve():
            shape = op.weights.shape
            right = op.weights.dtype == "float32" and shape[1:] == (width,) and 2 <= shape[0] <= MAX_TAPS
            right &= has(op.bias, width)
        case DeltaRule():
            right = 0 < op.key_heads <= op.value_heads and not op.value_heads % op.key_heads
            right &= 0 < op.key_dim <= MAX_STATE_DIM and 0 < op.value_dim <= MAX_STATE_DIM
            right &= known[op.x] == 2 * op.key_heads * op.key_dim + width
            right &= known.get(op.gates) == 2 * op.value_heads and abs(op.scale) <= _FLOAT32_MAX
            right &= has(op.decay_scale, op.value_heads) and has(op.decay_bias, op.value_heads)
        case Gather():
            right = all(
                known[x] == width if isinstance(x, str) else x.fits() and x.inputs == width
                for x in op.sources
            )
        case MatMul():
            halves = {(each.format, each.outputs) for each in op.matrices}
            right = all(each.fits() and each.inputs == known[op.x] for each in op.matrices)
            right &= has(op.gain, known[op.x]) and has(op.bias, width * (1 + op.gated))
            right &= not op.gated or (len(op.matrices), len(halves)) == (2, 1)
        case Norm():
            right = has(op.gain, width) and has(op.bias, width)
            right &= 0 < op.size <= op.columns <= width and not op.columns % op.size
        case Elementwise():
            right = has(op.gain, width) and has(op.bias, width) and known[op.times or op.x] == width
        case Join():
            right = all(0 <= first < end <= known[source] for source, first, end in op.parts)
        case _:
            right = True
    if residual := getattr(op, "residual", None):
        right &= known[residual] == width
    if activation := getattr(op, "activation", None):
        right &= activation.function in FUNCTIONS
        right &= abs(activation.before) <= _FLOAT32_MAX and abs(activation.after) <= _FLOAT32_MAX
    right &= 0 <= (getattr(op, "epsilon", None) or 0) <= _FLOAT32_MAX
    return width if right and width > 0 else None
