"""A routine as the structs of `kernels/program.h`, which explains their fields."""

from collections.abc import Mapping
from ctypes import Structure, addressof, c_double, c_float, c_int64, c_void_p

from edgeattn.program import ops as program
from edgeattn.program.ops import FUNCTIONS, Attend, Convolve, DeltaRule, Gather, Join, MatMul, Norm
from edgeattn_cpu.library import fields
from edgeattn_cpu.weights import PackedWeights

_KINDS = ("gather", "matmul", "norm", "elementwise", "join", "attend", "convolve", "delta_rule")


class CActivation(Structure):
    _fields_ = (("function", c_int64), *fields(c_float, "before after"))


class CTensor(Structure):
    _fields_ = fields(c_int64, "buffer count width")


class CPart(Structure):
    _fields_ = (("matrix", c_void_p), ("tensor", CTensor), *fields(c_int64, "first end"))


class COp(Structure):
    _fields_ = (
        ("kind", c_int64),
        *fields(CTensor, "out x times gates residual"),
        ("parts", c_void_p),
        ("part_count", c_int64),
        *fields(c_void_p, "gain bias"),
        ("activation", CActivation),
        ("epsilon", c_double),
        *fields(c_int64, "size columns centered gated attending layer shared state_at"),
        *fields(c_void_p, "weights decay_scale decay_bias"),
        *fields(c_int64, "taps key_heads value_heads key_dim value_dim"),
        ("scale", c_double),
    )


class CStep(Structure):
    _fields_ = (
        ("isa", c_void_p),
        ("threads", c_int64),
        ("call_seconds", c_double),
        ("ops", c_void_p),
        ("op_count", c_int64),
        *fields(c_void_p, "buffers counts transitions"),
        ("transition_count", c_int64),
        *fields(c_void_p, "scratch seconds"),
        ("done", c_int64),
    )


class Encoded:
    """`ops` has every op but the Inputs, whose rows are simply there."""

    def __init__(
        self, routine: program.Routine, tensors: Mapping[str, CTensor], weights: PackedWeights
    ) -> None:
        """A Gather's indices are buffer `count`, as an Input's rows are."""
        self._tensors, self._weights = tensors, weights
        self._parts: list[object] = []
        self.names = [name for name, op in routine.ops.items() if not isinstance(op, program.Input)]
        self.ops = (COp * len(self.names))()
        for name, encoded in zip(self.names, self.ops, strict=True):
            self._encode(routine.ops[name], tensors[name], encoded)

    def _encode(self, op: program.Op, out: CTensor, to: COp) -> None:
        tensors, weights = self._tensors, self._weights
        to.kind, to.out = _KINDS.index(op.op), out
        for field in ("x", "times", "gates", "residual"):
            if name := getattr(op, field, None):
                setattr(to, field, tensors[name])
        activation = getattr(op, "activation", None) or program.Activation()
        to.activation = (list(FUNCTIONS).index(activation.function), activation.before, activation.after)
        for field in ("gain", "bias", "weights", "decay_scale", "decay_bias"):
            setattr(to, field, weights.vector(getattr(op, field, None)))

        parts = []
        match op:
            case Gather():
                to.x = CTensor(out.count, out.count, 1)
                parts = [
                    CPart(None, tensors[x]) if isinstance(x, str) else CPart(weights.matrix(op, x))
                    for x in op.sources
                ]
            case MatMul():
                to.gated = op.gated
                if op.epsilon is not None:
                    to.size, to.epsilon = to.x.width, op.epsilon
                parts = [CPart(weights.matrix(op, each)) for each in op.matrices]
            case Norm():
                to.size, to.columns, to.epsilon, to.centered = op.size, op.columns, op.epsilon, op.centered
            case Join():
                parts = [CPart(None, tensors[source], first, end) for source, first, end in op.parts]
            case Attend():
                to.shared = op.shared
            case Convolve():
                to.taps = op.weights.shape[0]
            case DeltaRule():
                to.key_heads, to.value_heads = op.key_heads, op.value_heads
                to.key_dim, to.value_dim = op.key_dim, op.value_dim
                to.epsilon, to.scale = op.epsilon, op.scale
        self._parts.append(array := (CPart * len(parts))(*parts))
        to.parts, to.part_count = addressof(array), len(parts)
