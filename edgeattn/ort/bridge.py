"""The Python side of bridge.c: what the fused nodes of one session may do, and how they call back."""

import ctypes
import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_int64, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from edgeattn.errors import BadInput, OutOfMemory, Unsupported
from edgeattn.files import installed_file
from edgeattn.op import Array, AttentionSpec, Rotation
from edgeattn.plugin import Pool, native, smoothing
from edgeattn.program.manifest import Attention

T = TypeVar("T")


class Sizes(Structure):
    _fields_ = tuple((name, c_int64) for name in ("batch", "queries", "appended"))


class Planned(Structure):
    _fields_ = (*Sizes._fields_, ("keys", c_int64), ("native", c_int64))

    def expect(self, sizes: Sizes, *, keys: int, native: bool = True) -> None:
        self.queries, self.appended, self.keys, self.native = sizes.queries, sizes.appended, keys, native
        self.batch = sizes.batch

    @property
    def mask_shape(self) -> tuple[int, int, int]:
        return self.batch, self.queries, self.keys


class _Node(Structure):
    _fields_ = (
        ("attend", c_void_p),
        ("binding", c_void_p),
        ("planned", POINTER(Planned)),
        *((name, c_int64) for name in ("heads", "kv_heads", "head_dim", "value_dim")),
        *((name, c_int64) for name in ("pairs", "interleaved", "packed")),
    )


_Plan = CFUNCTYPE(None, c_int64, POINTER(Sizes))
_Attend = CFUNCTYPE(None, c_int64, POINTER(native.Call))


class _Session(Structure):
    _fields_ = (
        ("nodes", POINTER(_Node)),
        ("count", c_int64),
        ("plan", _Plan),
        ("attend", _Attend),
        ("done", c_int64),
        ("running", c_int64),
        ("failure", c_char_p),
        ("failed_node", c_int64),
    )


class CacheOwner(Protocol):
    """Whoever owns the caches during a run."""

    def attend(self, attention: Attention, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        """`Pool.attend`. The arrays are onnxruntime's, and last only as long as the call."""


class PlanningCacheOwner(CacheOwner, Protocol):
    """One that learns a step's sizes only from its nodes."""

    def plan(self, attention: Attention, sizes: Sizes) -> None:
        """Set `Bridge.planned[attention.cache]` for a node that has other sizes."""


def library_path() -> Path:
    return installed_file("edgeattn.ort", "libedgeattn_bridge.so")


@functools.cache
def _library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(library_path()))
    loaded.ea_open.argtypes, loaded.ea_open.restype = (POINTER(_Session), c_int64), c_bool
    loaded.ea_close.argtypes, loaded.ea_close.restype = (c_int64,), None
    return loaded


def _close(session: _Session, ticket: int) -> None:
    """`session` must live until its ticket is void."""
    _library().ea_close(ticket)


class Bridge:
    """One run at a time. A node calls its pool's binding if there is one, and otherwise the Host."""

    def __init__(
        self,
        attentions: Sequence[Attention],
        specs: Sequence[AttentionSpec],
        caches: int,
        *,
        asks_for_plans: bool,
    ) -> None:
        """With `asks_for_plans`, each run has a PlanningHost. Without, a node of other sizes is refused."""
        self.planned = [Planned(-1) for _ in range(caches)]
        self._nodes = (_Node * len(attentions))()
        for node, each in zip(self._nodes, attentions, strict=True):
            if not 0 <= each.cache < caches or (each.packed and each.head_dim != each.value_dim):
                raise BadInput(f"the manifest contradicts itself at {each.name!r}: prepare the model again")
            node.planned = ctypes.pointer(self.planned[each.cache])
            node.heads, node.kv_heads, node.head_dim = each.heads, each.kv_heads, each.head_dim
            node.value_dim, node.packed = each.value_dim, each.packed
            node.pairs, node.interleaved = each.rope_dim // 2, each.interleaved
        self._bindings: dict[int, native.Binding] = {}

        self._calls = calls = _Callbacks(attentions, specs, self.planned)
        self._session = calls.session
        if not asks_for_plans:
            self._session.plan = _Plan()
        self._session.nodes, self._session.count = self._nodes, len(attentions)

        tickets = (int.from_bytes(os.urandom(8), "little") >> 1 for _ in range(1000))
        ticket = next((each for each in tickets if _library().ea_open(self._session, each)), None)
        if ticket is None:
            raise Unsupported("thousands of edgeattn sessions are open at once: close some")
        self.ticket = np.array(ticket, np.int64)
        weakref.finalize(self, _close, self._session, ticket).atexit = False

    def bind(self, index: int, pool: Pool, layer: int) -> bool:
        """Let a node call `pool` directly, if it is native."""
        if not isinstance(pool, native.NativePool) or not smoothing.takes(pool, self._calls.specs[index]):
            return False
        binding = pool.bind(layer, self._calls.specs[index])
        self._bindings[index] = binding
        self._nodes[index].attend, self._nodes[index].binding = binding.function, binding.argument
        return True

    def change(self, index: int, spec: AttentionSpec, pool: Pool, layer: int) -> None:
        """Give a node another spec of the same sizes, between runs."""
        self._calls.specs[index] = spec
        self.bind(index, pool, layer)

    def run(self, work: Callable[[], T], host: CacheOwner | None, *, calls_back: bool) -> T:
        """`work` runs the session. What a callback raised comes out of here as itself.

        ctypes swallows a KeyboardInterrupt that strikes on the way into a callback. So if there may be
        callbacks, Ctrl-C waits for the start of the next one, or for the end of the run.
        """
        calls, session = self._calls, self._session
        handler = None
        if calls_back and threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
        calls.host, calls.handler, calls.raised, session.failure = host, handler, None, None
        try:
            if callable(handler):
                signal.signal(signal.SIGINT, calls.postpone)
            session.running = True
            return work()
        except Exception:
            if calls.raised is None and session.failure is None:
                raise
        finally:
            session.running, calls.host = False, None
            if callable(handler):
                signal.signal(signal.SIGINT, handler)
                calls.deliver()
        raise calls.failure()


class _Callbacks:
    def __init__(
        self, attentions: Sequence[Attention], specs: Sequence[AttentionSpec], planned: Sequence[Planned]
    ) -> None:
        self.attentions, self.specs, self._planned = attentions, list(specs), planned
        self.host: CacheOwner | None = None
        self.handler: Any = None
        self.raised: BaseException | None = None
        self._signals: list[tuple[int, object]] = []
        self.session = _Session(
            plan=_Plan(functools.partial(self._guarded, self._plan)),
            attend=_Attend(functools.partial(self._guarded, self._attend)),
        )

    def postpone(self, number: int, frame: object) -> None:
        self._signals.append((number, frame))

    def deliver(self) -> None:
        if self._signals:
            signals, self._signals = self._signals, []
            self.handler(*signals[0])

    def failure(self) -> BaseException:
        raised, self.raised = self.raised, None
        if isinstance(raised, MemoryError) and not isinstance(raised, OutOfMemory):
            return OutOfMemory(f"the system refused memory during attention: {raised}")
        if raised is not None:
            return raised
        index, message = self.session.failed_node, self.session.failure.decode()
        name = self.attentions[index].name if 0 <= index < len(self.attentions) else index
        return BadInput(f"attention {name!r} cannot run: {message}")

    def _guarded(self, callback: Callable[[Any, int, Any], None], index: int, pointer: Any) -> None:
        try:
            self.deliver()
            assert self.host is not None
            callback(self.host, index, pointer.contents)
        except BaseException as error:
            self.raised = error
        else:
            self.session.done = True

    def _plan(self, host: PlanningCacheOwner, index: int, sizes: Sizes) -> None:
        host.plan(self.attentions[index], sizes)

    def _attend(self, host: CacheOwner, index: int, call: native.Call) -> None:
        attention, spec = self.attentions[index], self.specs[index]
        q = _rows(call.q, call.queries, spec.heads, spec.head_dim)
        k = _rows(call.k, call.appended, spec.kv_heads, spec.head_dim)
        v = _rows(call.v, call.appended, spec.kv_heads, spec.value_dim)
        if (turn := call.rotation).cos:
            cos, sin = (_view(each, np.float32, (call.queries, turn.pairs)) for each in (turn.cos, turn.sin))
            spec = replace(spec, rotation=Rotation(cos, sin, bool(turn.interleaved)))
        if (mask := call.mask).data:
            planned = self._planned[attention.cache]
            full = (planned.batch, spec.heads, planned.queries, planned.keys)
            strides = (mask.sequence, mask.head, mask.query, mask.key)
            shape = tuple(size if stride else 1 for size, stride in zip(full, strides, strict=True))
            spec = replace(spec, mask=_view(mask.data, np.float32 if mask.additive else np.bool_, shape))
        out = _view(call.out, np.float32, (call.queries, spec.heads, spec.value_dim), writeable=True)
        out[...] = host.attend(attention, spec, q, k, v)


def _rows(rows: native.CRows, tokens: int, heads: int, dim: int) -> Array:
    return _view(rows.data, np.float32, (tokens, heads, dim), (rows.token, rows.head, 4))


class _Memory:
    __array_interface__: dict[str, object]


def _view(
    address: int, dtype: Any, shape: tuple[int, ...], strides: Any = None, *, writeable: bool = False
) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = _Memory()
    layout = {"shape": shape, "strides": strides, "typestr": np.dtype(dtype).str}
    memory.__array_interface__ = {"version": 3, "data": (address, not writeable), **layout}
    return np.asarray(memory)
