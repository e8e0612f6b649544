"""What `edgeattn verify` does: run a model in the stand-in and in plain onnxruntime, and compare."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.errors import BadInput, Error, Unsupported
from edgeattn.op import Array, checks
from edgeattn.op.storage import DEFAULT_KV, STORAGE
from edgeattn.ort.graph_session import translated
from edgeattn.ort.loading import onnxruntime_session
from edgeattn.ort.probes import Probe
from edgeattn.ort.session import InferenceSession, own_precision
from edgeattn.program.manifest import INPUT_IDS, Manifest

DECODE_STEPS, SECOND_TURN = 8, 8
_LOGITS = "logits"
Outputs = dict[str, Array]


@dataclass(frozen=True)
class Stage:
    name: str
    error: float
    """The largest difference, as a share of the largest output."""
    kl: float | None
    """The mean over tokens, in nats. None, like `top_token`, for a model that predicts no tokens."""
    top_token: float | None
    """The share of tokens at which both would pick the same one."""
    passed: bool


@dataclass(frozen=True)
class Verdict:
    backend: str
    kv: str
    fused: int
    left: int
    max_error: float | None
    max_kl: float | None
    stages: tuple[Stage, ...]
    passed: bool


def verify(
    path: Path,
    config: Mapping[str, Any],
    *,
    backend: str = "auto",
    kv: str | None = None,
    threads: int | None = None,
    tokens: int = 48,
    max_error: float | None = None,
    max_kl: float | None = None,
) -> Verdict:
    """`tokens` is the length of the prompt. The limits that are not given follow the precision.

    With no `kv`, the cache has the model's precision, whose limit shows the smallest fault. A text decoder
    that passes then gets the verdict of the cache that `load` would give it.
    """
    run = partial(_verdict, path, config, backend, threads, checks.count("tokens", tokens, most=2**20))
    verdict, is_decoder = run(kv, max_error, max_kl)
    return run(DEFAULT_KV, max_error, max_kl)[0] if kv is None and is_decoder and verdict.passed else verdict


def _verdict(
    path: Path,
    config: Mapping[str, Any],
    backend: str,
    threads: int | None,
    tokens: int,
    kv: str | None,
    max_error: float | None,
    max_kl: float | None,
) -> tuple[Verdict, bool]:
    """And whether `load` takes the model."""
    session = InferenceSession(path, backend=backend, kv=kv, threads=threads)
    manifest = session._manifest
    ids = any(port.name == INPUT_IDS for port in manifest.inputs)
    causal = any(each.causal for each in manifest.attentions)
    generates = ids and (causal or any(port.name.startswith("past") for port in manifest.inputs))
    generates &= any(port.name == _LOGITS for port in manifest.outputs)
    needed = tokens + (DECODE_STEPS + SECOND_TURN) * generates
    if ids and manifest.context_length is not None and needed > manifest.context_length:
        raise BadInput(f"the context is full at {manifest.context_length} tokens: verify with fewer")
    if max_error is None and (max_kl is None or not generates):  # only logits have a KL
        max_error, max_kl = _limits(manifest, kv, generates)

    plain = PlainSession(path)
    stages = []
    for name, ours, theirs in _runs(
        lambda each: Probe(each, manifest, config, tokens), session, plain, generates, tokens
    ):
        error, kl, top = _compare(ours, theirs, generates)
        within = (
            limit is None or figure is None or figure <= limit
            for figure, limit in ((error, max_error), (kl, max_kl))
        )
        stages.append(Stage(name, error, kl, top, all(within) and bool(np.isfinite(error))))
    if session._fallback.has_run:
        raise Unsupported("the made-up feeds ran with no attention fused, so there was nothing to compare")
    held = kv or next(map(own_precision, manifest.attentions), "float32")
    report, passed = session.report, all(each.passed for each in stages)
    verdict = Verdict(
        report.backend, held, report.fused, len(report.left), max_error, max_kl, tuple(stages), passed
    )
    return verdict, generates and not any("encoder" in port.name for port in manifest.inputs)


def _limits(manifest: Manifest, kv: str | None, generates: bool) -> tuple[float | None, float | None]:
    """Where values are quantized to eight bits, one that rounds the other way moves single outputs far."""
    if (kv and STORAGE[checks.kv_type(kv)].quantized) or manifest.rounds_activations:
        # Sound models reach a KL of 0.005 over a few tokens, and 0.01 if they quantize their activations.
        return (None, 1.5e-2 if manifest.rounds_activations else 1e-2) if generates else (0.1, None)
    narrow = kv == "float16" or any(each.dtype != "float32" for each in manifest.attentions)
    return (2e-2 if narrow else 1e-4), None


class PlainSession:
    """The model in onnxruntime alone."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.enable_mem_reuse = False  # it trusts declared sizes, which some exporters get wrong
        try:
            self._session = onnxruntime_session(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise self._refusal(error) from error

    def run(self, names: None, feeds: Mapping[str, Array]) -> Any:
        try:
            return self._session.run(names, feeds)
        except Exception as error:
            raise self._refusal(error) from error

    def _refusal(self, error: Exception) -> Error:
        found = translated(error, "there is nothing to compare with, as plain onnxruntime refuses the model")
        return Unsupported(str(found)) if isinstance(found, BadInput) else found


def _runs(
    probe: Callable[[Any], Probe], session: Any, plain: PlainSession, generates: bool, tokens: int
) -> Iterator[tuple[str, list[Outputs], list[Outputs]]]:
    ours, theirs = probe(session), probe(plain)
    if not generates:
        expected = theirs.step(None)
        yield "whole input", [ours.step(None)], [expected]
        return
    ids, singly = _own_text(probe(plain), tokens + DECODE_STEPS + SECOND_TURN)
    turn = tokens + DECODE_STEPS
    stages = {
        "prefill": [slice(tokens)],
        "decode": [slice(at, at + 1) for at in range(tokens, turn)],
        "second turn": [slice(turn, None)],
    }
    for name, steps in stages.items():
        try:
            references = [theirs.step(ids[each]) for each in steps]
        except Unsupported:
            if name != "second turn":
                raise
            references = [{_LOGITS: singly[None, turn:]}]  # some graphs take one token at a time on a cache
        yield name, [ours.step(ids[each]) for each in steps], references


def _own_text(probe: Probe, count: int) -> tuple[Array, Array]:
    """Tokens that the model samples itself, with the logits after each. Random ones would be unlike text."""
    rng, ids, rows = np.random.default_rng(0), [1], []
    for _ in range(count):
        rows.append(probe.step(np.array(ids[-1:]))[_LOGITS][0, -1])
        ids.append(int(np.argmax(rows[-1] + rng.gumbel(size=len(rows[-1])))))
    return np.array(ids[:-1]), np.array(rows)


def _compare(
    ours: list[Outputs], theirs: list[Outputs], generates: bool
) -> tuple[float, float | None, float | None]:
    def joined(runs: list[Outputs], name: str) -> Array:
        return np.concatenate([np.ravel(each[name]) for each in runs]).astype(np.float64)

    errors = [0.0]
    for name in (
        name for name, each in theirs[0].items() if isinstance(each, np.ndarray) and each.dtype.kind in "fV"
    ):
        a, b = joined(ours, name), joined(theirs, name)
        finite = np.isfinite(b)
        errors.append(np.abs(a[finite] - b[finite]).max(initial=0) / (np.abs(b[finite]).max(initial=0) or 1))
    if not generates:
        return float(np.max(errors)), None, None
    q, p = (
        _log_softmax(joined(each, _LOGITS).reshape(-1, each[0][_LOGITS].shape[-1])) for each in (ours, theirs)
    )
    kl = np.where(np.exp(p) > 0, np.exp(p) * (p - q), 0).sum(axis=-1).mean()
    return float(np.max(errors)), max(float(kl), 0), float(np.mean(p.argmax(axis=-1) == q.argmax(axis=-1)))


def _log_softmax(x: Array) -> Array:
    x = x - x.max(axis=-1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))  # type: ignore[no-any-return]
