"""Open a fused graph in onnxruntime, which needs the bridge and the weights' folder among its options."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from edgeattn import forks
from edgeattn.errors import BadInput, Unsupported
from edgeattn.graph.external_data import with_subgraph_tensors_inline
from edgeattn.op import Array
from edgeattn.ort.bridge import library_path
from edgeattn.plugin.cores import thread_limit
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Manifest
from edgeattn.program.weights import Files, TensorRef

FATAL = 4  # onnxruntime logs each error that it also raises
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_SPIN = "session.intra_op.spin_duration_us"
_REGISTERED = "edgeattn.registered"
# An ONNX model whose only input, x, is its output.
_PORT = b"\n\x01x\x12\x04\n\x02\x08\x01"
_EMPTY_MODEL = b"\x08\x08B\x02\x10\x12:\x19\x12\x01gZ\t" + _PORT + b"b\t" + _PORT
_lock = forks.lock()

# Without this, importing onnxruntime stores an identifier and starts a thread that reports to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def onnxruntime_session(*arguments: Any, **named: Any) -> Any:
    """onnxruntime's own InferenceSession, even if a program has put ours under that name."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession(*arguments, **named)


def own_options() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise Unsupported(
            f"this model or backend needs onnxruntime ({error}): install it. Most prepared decoders do "
            "without on a backend that runs them whole, and `edgeattn prepare` names those that cannot"
        ) from error

    options = onnxruntime.SessionOptions()
    # Threads take ever smaller shares of a matmul, so that none waits long for the last: 4% of a decode.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    return options


def open_session(
    fused: Fused, options: Any, threads: int, *, borrowed: bool = False, **arguments: Any
) -> Any:
    """`options` stay fit for another session. `borrowed` ones are the user's. Raises onnxruntime's errors."""
    _require_weights(fused.manifest)
    arguments = {"providers": ["CPUExecutionProvider"], "enable_fallback": False, **arguments}
    threads = min(threads, thread_limit())
    with _lock:
        if not borrowed:
            return _open(fused, _spinning_briefly(_copy(options)), threads, arguments)
        with suppress(Exception):
            return _open(fused, _spinning_briefly(_copy(options)), threads, arguments)
        # The copy lacks the user's own custom ops. onnxruntime logs a warning for the entry that is put back.
        before = _entry(options, _WEIGHTS_FOLDER)
        try:
            return _open(fused, options, threads, arguments)
        finally:
            if _entry(options, _WEIGHTS_FOLDER) != before:
                options.add_session_config_entry(_WEIGHTS_FOLDER, before)


def _open(fused: Fused, options: Any, threads: int, arguments: dict[str, Any]) -> Any:
    import onnxruntime

    if not _entry(options, _REGISTERED):
        options.register_custom_ops_library(str(library_path()))
        options.add_session_config_entry(_REGISTERED, "1")
    if fused.manifest.weights:
        options.add_session_config_entry(_WEIGHTS_FOLDER, os.fsencode(fused.manifest.weights_folder))
    graph, mapped = fused.graph, {}
    if _copies_weights(fused.manifest, options):
        # onnxruntime copies the tensors that the graph names, but leaves a subgraph's in their file.
        mapped = _mapped(fused.manifest)
        graph = with_subgraph_tensors_inline(
            graph, lambda span: bytes(mapped[span.location][span.start : span.end])
        )
        options.add_external_initializers_from_files_in_memory(
            [*mapped], [*mapped.values()], [*map(len, mapped.values())]
        )
    with _changed(
        options,
        intra_op_num_threads=threads,
        execution_mode=onnxruntime.ExecutionMode.ORT_SEQUENTIAL,  # a pool serves one node at a time
        log_severity_level=FATAL if options.log_severity_level < 0 else options.log_severity_level,
    ):
        return onnxruntime_session(graph, options, **arguments)


def _copies_weights(manifest: Manifest, options: Any) -> bool:
    """onnxruntime maps their files, so that a later write changes the results, and a truncation is a crash.

    The stand-in session keeps that habit, as does a single run that turns prepacking off to spare a copy.
    """
    return (
        bool(manifest.generation and manifest.weights)
        and not _entry(options, "session.disable_prepacking")
        and hasattr(options, "add_external_initializers_from_files_in_memory")  # not in Python 3.10's
    )


def _mapped(manifest: Manifest) -> dict[str, Array]:
    """The weights' files, which are mapped for as long as the arrays live."""
    files = Files(Path(manifest.weights_folder), b"", manifest.weights)
    return {
        name: files.map(TensorRef(name, 0, "uint8", (size,)))
        for name, size in manifest.weights.items()
        if size
    }


def _copy(options: Any) -> Any:
    """SessionOptions can be neither copied nor listed, but a session gives a copy of those that it got."""
    idle = {
        "enable_profiling": False,
        "optimized_model_filepath": "",
        "log_severity_level": FATAL,
        "intra_op_num_threads": options.intra_op_num_threads or 1,  # 0 starts a thread for every core
    }
    with _changed(options, **idle):
        copy = onnxruntime_session(
            _EMPTY_MODEL, options, providers=["CPUExecutionProvider"]
        ).get_session_options()
    for name in idle:
        setattr(copy, name, getattr(options, name))
    return copy


def _spinning_briefly(options: Any) -> Any:
    """Idle threads otherwise spin for milliseconds, using up their share of cores that others also want."""
    if not _entry(options, _SPIN) and not _entry(options, "session.intra_op.allow_spinning"):
        options.add_session_config_entry(_SPIN, "200")  # longer than the gap between two nodes
    return options


@contextmanager
def _changed(options: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(options, name) for name in values}
    try:
        for name, value in values.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)


def _entry(options: Any, key: str) -> str:
    with suppress(RuntimeError):
        return str(options.get_session_config_entry(key))
    return ""


def _require_weights(manifest: Manifest) -> None:
    for name, size in manifest.weights.items():
        path = Path(manifest.weights_folder, name)
        if not os.access(path, os.R_OK):
            raise BadInput(
                f"the model's weights were in {path}, which is gone: put it back or load the model anew"
            )
        if path.stat().st_size != size:
            raise BadInput(f"{path} has changed since the model was fused: load or prepare the model anew")
