"""A stand-in for onnxruntime.InferenceSession, with fused attention and a managed cache."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from edgeattn import forks
from edgeattn.cache import RuntimeManager
from edgeattn.errors import BadInput, DeviceLost, OutOfMemory, Unsupported, memory_errors
from edgeattn.files import as_path
from edgeattn.graph import fuse_model
from edgeattn.op import KV, STORAGE, Array, AttentionSpec, checks
from edgeattn.ort.arrays import KnownRows
from edgeattn.ort.bridge import Bridge, Sizes
from edgeattn.ort.caches import Kept, ScratchPages
from edgeattn.ort.calibration import calibrated_if_possible
from edgeattn.ort.fallback import Fallback
from edgeattn.ort.feeds import FeedChecker, WrongFeed
from edgeattn.ort.graph_session import GraphSession
from edgeattn.ort.host_graphs import Opener, SessionProgram
from edgeattn.ort.io_binding import IOBinding
from edgeattn.ort.lengths import GRAPH_INPUTS, Lengths, read_lengths
from edgeattn.ort.loading import own_options
from edgeattn.ort.present import Present
from edgeattn.ort.timing import session_seconds
from edgeattn.plugin import HostAllocator
from edgeattn.plugin.choice import Choice, choose
from edgeattn.plugin.compiled import Stepping, gpus_get_models, whole_model
from edgeattn.plugin.compiling import compiles_for_gpu
from edgeattn.plugin.race import Race
from edgeattn.plugin.registry import registry
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import POSITIONS, SHAPE_OF, TICKET, Attention, Manifest
from edgeattn.program.report import Report
from edgeattn.program.smoothing import smoothed_specs, stored_factors
from edgeattn.snapshot import Snapshot

_log = logging.getLogger("edgeattn")
Buffers: TypeAlias = Mapping[str, Array | None]
"""The memory that the caller has for some outputs."""
_OF_ONNXRUNTIME = (
    *("get_modelmeta", "get_overridable_initializers", "get_providers", "get_provider_options"),
    *("get_session_options", "get_profiling_start_time_ns", "end_profiling"),
    *("disable_fallback", "enable_fallback"),
)


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Takes what onnxruntime's takes, and has the same inputs and outputs.

    `kv` is how keys and values are held: "int8", "int4", "float16" or "float32"; None keeps the model's.
    With `strict`, an attention that cannot be fused is an error. `presents` are "handles" or "arrays".
    Runs from several threads take turns.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        backend: str = "auto",
        kv: str | None = None,
        threads: int | None = None,
        strict: bool = False,
        presents: str = "handles",
        **arguments: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise BadInput(f"a model is a path or bytes, not {type(path_or_bytes).__name__}")
        if presents not in ("handles", "arrays"):
            raise BadInput(f"presents must be 'handles' or 'arrays', not {presents!r}")
        self._gives_arrays = presents == "arrays"
        options = own_options() if sess_options is None else sess_options
        import onnxruntime  # after own_options, which explains its absence

        if not isinstance(options, onnxruntime.SessionOptions):
            raise BadInput(f"sess_options must be onnxruntime's SessionOptions, not {type(options).__name__}")
        held = None if kv is None else checks.kv_type(kv)
        threads = options.intra_op_num_threads or None if threads is None else threads
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else as_path(path_or_bytes).absolute()
        self._model_path = None if isinstance(model, bytes) else str(model)  # optimum reads onnxruntime's
        snapshot = Snapshot([] if isinstance(model, bytes) else [model])
        fused = fuse_model(
            model,
            lowers=gpus_get_models() and compiles_for_gpu(choose(backend, threads, [], race=False).backend),
        )
        weights = Snapshot(Path(fused.manifest.weights_folder, name) for name in fused.manifest.weights)
        if held and STORAGE[held].quantized:
            why = "its int8 keys are smoothed as the real feeds show them"
            fused = calibrated_if_possible(fused) or Fused(fused.graph, replace(fused.manifest, obstacle=why))
        self._manifest = manifest = fused.manifest
        if strict and manifest.left:
            first = manifest.left[0]
            raise Unsupported(
                f"{len(manifest.left)} attentions cannot be fused, the first {first.node!r} because "
                f"{first.reason}: leave out strict=True to run them in onnxruntime"
            )

        specs = [each.spec(held or own_precision(each)) for each in manifest.attentions]
        specs = _smoothed(manifest, specs)
        if providers is not None:
            arguments.update(providers=providers, provider_options=provider_options)

        def opened(graph: Fused, threads: int = 1) -> GraphSession:
            borrowed = options is sess_options
            return GraphSession(
                graph, options if borrowed else own_options(), threads, borrowed=borrowed, **arguments
            )

        def seconds(name: str, threads: int) -> float:
            return session_seconds(
                lambda: InferenceSession(
                    model, sess_options, backend=name, kv=kv, threads=threads, **arguments
                ),
                manifest,
            )

        race = Race(lambda: ("session", fused.shape_digest(), held, providers), seconds)
        choice = choose(backend, threads, specs, race=race)
        choice, found = _placed(fused, backend, choice, specs, opened)
        self._program = None if isinstance(found, str) else found
        if self._program is not None:
            self._graph_session, self._inputs = self._program.graph_session, self._program.inputs
        else:
            self._graph_session = opened(fused, choice.target.threads)
            self._inputs = self._graph_session.inputs
        snapshot.require_unchanged()
        weights.require_unchanged()
        self._bridge = Bridge(manifest.attentions, specs, len(manifest.caches), asks_for_plans=True)
        self._caches = _caches(manifest, specs, choice, self._bridge)
        self._kept = [each for each in self._caches if isinstance(each, Kept)]
        self._fallback = Fallback(
            model, manifest, (snapshot, weights), lambda graph: opened(graph, choice.target.threads)
        )
        self._sinks: dict[int, tuple[float, ...]] = {
            index: () for index, each in enumerate(manifest.attentions) if each.fed_sinks
        }
        self._specs, self._evicts = specs, any(each.evicts for each in manifest.attentions)
        overridable = {each.name for each in self._graph_session.session.get_overridable_initializers()}
        self._feeds = FeedChecker(manifest, overridable)
        self._passed = {each.name for each in manifest.inputs}.intersection(self._inputs) | overridable
        self._shaped = [name for name in self._inputs if name.startswith(SHAPE_OF)]
        self._of_lengths = [name for name in GRAPH_INPUTS if name in self._inputs]
        self._outputs = dict.fromkeys(each.name for each in manifest.outputs)
        self._lock = forks.lock()
        obstacle = found if isinstance(found, str) else None
        self.report = Report(len(manifest.attentions), manifest.left, choice.name, obstacle, not obstacle)

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(each.name, each.type, list(each.shape or ())) for each in self._manifest.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(each.name, each.type, list(each.shape or ())) for each in self._manifest.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The outputs of these names, or all. A `present` is to be fed back as the past."""
        if isinstance(output_names, str):
            raise BadInput(f"the outputs must be a list of names, or None: write [{output_names!r}]")
        names = list(output_names or (each.name for each in self._manifest.outputs))
        return self._results(names, input_feed, run_options, {} if self._gives_arrays else None)

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding) or not iobinding.outputs:
            raise BadInput("the binding must come from session.io_binding(), and have an output bound")
        iobinding.deliver(
            self._results([*iobinding.outputs], iobinding.inputs, run_options, iobinding.outputs)
        )

    def __getattr__(self, name: str) -> Any:
        if name in _OF_ONNXRUNTIME:
            return getattr(self._graph_session.session, name)
        hint = ": to put it under a library, call edgeattn.replace_onnxruntime()" if name == "_sess" else ""
        raise AttributeError(f"edgeattn.InferenceSession has no {name}{hint}")

    def _results(
        self, names: Sequence[str], input_feed: Mapping[str, Any], run_options: Any, buffers: Buffers | None
    ) -> list[Any]:
        """With `buffers`, presents are arrays."""
        for name in names:
            if name not in self._outputs:
                raise BadInput(f"the model has no output {name!r}: see session.get_outputs()")
        with memory_errors(), self._lock:
            feeds = self._feeds.checked(input_feed)
            self._reset(buffers is not None)  # a forked child may find another thread's run half done
            try:
                results = self._run(names, self._feeds.as_assumed(feeds), run_options, buffers)
            except BadInput as refusal:
                if isinstance(refusal, WrongFeed) or not self._manifest.attentions:
                    raise
                return self._fallback.run(names, feeds, run_options, refusal)
            finally:
                self._reset()
        return [results[name] for name in names]

    def _reset(self, as_arrays: bool = False) -> None:
        for kept in self._kept:
            kept.reset(as_arrays)

    def _run(
        self, names: Sequence[str], feeds: dict[str, Any], run_options: Any, buffers: Buffers | None
    ) -> dict[str, Any]:
        run = _Run(self._caches, feeds, self._evicts)
        inputs = {name: feeds[name] for name in self._passed if name in feeds}
        inputs.update({name: np.asarray(each) for name, each in inputs.items() if type(each) is Present})
        inputs.update({name: np.array(feeds[name[len(SHAPE_OF) :]].shape, np.int64) for name in self._shaped})
        if TICKET in self._inputs:
            inputs[TICKET] = self._bridge.ticket
        for name in self._of_lengths:
            inputs[name] = run.lengths(next(x for x in self._kept if x.cache.lengths)).graph_input(name)
        self._take_sinks(feeds)
        try:
            with run.steps:
                if self._program is None:
                    results = self._run_graph_session(names, inputs, run, run_options)
                else:
                    results = self._program.run({**feeds, **inputs}, run.stepping, run_options)
        except BadInput as error:
            if error.__cause__ is None:  # it is ours, and not onnxruntime's
                raise
            raise self._feeds.explain(feeds, inputs.get(POSITIONS)) or error from error.__cause__
        for kept in self._kept:
            results.update(kept.presents(feeds) if buffers is None else kept.arrays(feeds, buffers))
        return results

    def _take_sinks(self, feeds: Mapping[str, Any]) -> None:
        for index, before in self._sinks.items():
            attention = self._manifest.attentions[index]
            sinks = tuple(feeds[str(attention.fed_sinks)].astype(np.float32).ravel().tolist())
            if sinks != before or not sinks:
                kept = self._caches[attention.cache]
                assert isinstance(kept, Kept)
                spec = replace(attention, sinks=sinks).spec(self._specs[index].kv)
                spec = spec.with_smoothing(self._specs[index].smoothing)
                self._bridge.change(index, spec, *kept.manager.pool(attention.layer))
                self._sinks[index] = sinks

    def _run_graph_session(
        self, names: Sequence[str], inputs: dict[str, Any], run: "_Run", options: Any
    ) -> dict[str, Any]:
        fetched = [name for name in dict.fromkeys(names) if name in self._graph_session.outputs]
        fetched = fetched or [min(self._graph_session.outputs)]  # onnxruntime wants some output named
        arrays = self._bridge.run(
            lambda: self._graph_session.run(fetched, inputs, options), run, calls_back=True
        )
        return dict(zip(fetched, arrays, strict=True))


@dataclass
class _Run:
    """The bridge's Host for one run."""

    caches: Sequence[ScratchPages | Kept]
    feeds: Mapping[str, Any]
    evicts: bool
    """Whether any layer's past does."""
    steps: ExitStack = field(default_factory=ExitStack)
    _lengths: dict[Kept, Lengths] = field(default_factory=dict)

    def lengths(self, kept: Kept) -> Lengths:
        if kept not in self._lengths:
            whole = (name for name, layer, _ in kept.pasts if not layer.evicts)
            shape = self.feeds[name].shape if (name := next(whole, None)) else (-1,) * 4
            slots = shape[2] if kept.pasts else None
            self._lengths[kept] = read_lengths(kept.cache, self.feeds, slots, evicts=self.evicts)
        return self._lengths[kept]

    def plan(self, attention: Attention, sizes: Sizes) -> None:
        cache = self.caches[attention.cache]
        if isinstance(cache, ScratchPages):
            cache.plan(sizes)
        else:
            cache.plan(sizes, self.feeds, self.lengths(cache) if cache.cache.lengths else None, self.steps)

    def attend(self, attention: Attention, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        return self.caches[attention.cache].attend(attention, spec, q, k, v)

    def stepping(self, attention: Attention, sizes: Array | None) -> Stepping:
        """The Planner of a model that runs on the device."""
        assert sizes is not None
        batch, tokens = sizes.tolist()
        self.plan(attention, Sizes(batch, tokens, tokens))
        return self.caches[attention.cache].stepping()


def _placed(
    fused: Fused, backend: str, choice: Choice, specs: Sequence[AttentionSpec], opener: Opener
) -> tuple[Choice, SessionProgram | str]:
    """The backend, and the model on its device or why it is not. `auto` leaves a GPU that has no room."""
    if not compiles_for_gpu(choice.backend):
        return choice, f"backend {choice.name} gets only the attention of an InferenceSession"
    try:
        return choice, whole_model(
            fused, choice, lambda: SessionProgram(fused, choice, specs, HostAllocator(), opener)
        )
    except (OutOfMemory, DeviceLost) as error:
        if backend.strip().lower() != "auto":
            raise
        gpus = [name for name, each in registry().backends.items() if compiles_for_gpu(each)]
        other = choose(backend, choice.target.threads, specs, without=gpus)
        _log.warning(f"moving from backend {choice.name} to {other.name}, because {error}")
        return other, str(error)


def own_precision(attention: Attention) -> KV:
    return "float16" if attention.dtype == "float16" else "float32"


def _smoothed(manifest: Manifest, specs: Sequence[AttentionSpec]) -> list[AttentionSpec]:
    """Nodes that take turns in one layer of scratch each need a table of their own."""
    places = [
        (each, 0) if manifest.caches[each.cache].kind == "scratch" else (each.cache, each.layer)
        for each in manifest.attentions
    ]
    return smoothed_specs(specs, stored_factors(manifest, specs), places)


def _caches(
    manifest: Manifest, specs: Sequence[AttentionSpec], choice: Choice, bridge: Bridge
) -> list[ScratchPages | Kept]:
    caches: list[ScratchPages | Kept] = []
    factors = stored_factors(manifest, specs)
    learns = manifest.smoothing is None and any(STORAGE[each.kv].quantized for each in specs)
    learns &= not any(each.shared for each in manifest.attentions)  # a layer can learn only once in a step
    managers: dict[tuple[object, ...], RuntimeManager] = {}
    known = defaultdict[tuple[object, ...], KnownRows](KnownRows)
    for number, (cache, planned) in enumerate(zip(manifest.caches, bridge.planned, strict=True)):
        members = {index: each for index, each in enumerate(manifest.attentions) if each.cache == number}
        spec = specs[min(members)]
        if cache.kind == "scratch":
            caches.append(scratch := ScratchPages(choice, spec, planned, learns))
            for index in members:
                bridge.bind(index, scratch.pool, 0)
            continue
        # The two branches of a merged decoder share managers, so that one takes the other's handles.
        layers = {each.layer: index for index, each in members.items() if not each.shared}
        key = (cache.store, len(layers), spec.kv_heads, spec.head_dim, spec.value_dim, spec.kv)
        if key not in managers:
            managers[key] = RuntimeManager(
                layers=len(layers),
                kv_heads=spec.kv_heads,
                head_dim=spec.head_dim,
                value_dim=spec.value_dim,
                kv=spec.kv,
                backend=choice.name,
                threads=choice.target.threads,
                factors=None if learns else [factors[layers[layer]] for layer in sorted(layers)],
            )
        caches.append(Kept(cache, list(members.values()), spec, managers[key], known[key], planned, learns))
        for index, each in members.items():
            bridge.bind(index, *managers[key].pool(each.layer))
    return caches
