"""edgeattn and plain onnxruntime on a workload, each in a process of its own."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from edgeattn.bench.run import BenchmarkRun, Workload, measure
from edgeattn.decode.decoder import PREFILL_SIZE, Decoder
from edgeattn.op import Array
from edgeattn.ort.graph_session import translated
from edgeattn.ort.loading import FATAL, onnxruntime_session
from edgeattn.ort.probes import Probe
from edgeattn.program.fused import Fused
from edgeattn.program.manifest import Manifest
from edgeattn.text.model import load


def run_edgeattn(model: str, vocab_size: int, workload: Workload, **options: Any) -> BenchmarkRun:
    """`options` are those of `load`."""
    with load(model, **options) as loaded:

        def continued(tokens: Any) -> Generator[int, None, None]:
            conversation = loaded.conversation()
            try:
                while True:
                    tokens = [int(conversation.feed(tokens).argmax())]
                    yield tokens[0]
            finally:
                conversation.close()

        return measure(continued, vocab_size, workload)


def run_program(fused: Fused, workload: Workload, **options: Any) -> BenchmarkRun:
    """For a model that has no tokenizer, and so cannot be loaded. `options` are the decoder's."""
    with closing(Decoder(fused, **options)) as decoder:

        def continued(tokens: Any) -> Generator[int, None, None]:
            with decoder.manager.new() as cache:
                while True:
                    tokens = [int(decoder.forward([(cache, tokens)]).argmax())]
                    yield tokens[0]

        return measure(continued, decoder.vocab_size, workload)


def run_onnxruntime(path: Path, manifest: Manifest, workload: Workload, *, threads: int) -> BenchmarkRun:
    """The usual loop, whose presents go back in as the past. It reads a prompt in the slices that we do."""
    import onnxruntime

    generation = manifest.generation
    assert generation is not None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, FATAL

    def continued(tokens: Array) -> Generator[int, None, None]:
        probe = Probe(session, manifest, {}, 1)
        while True:
            for start in range(0, len(tokens), PREFILL_SIZE):
                logits = probe.step(tokens[start : start + PREFILL_SIZE])[generation.logits]
            tokens = np.array([logits[0, -1].argmax()])
            yield int(tokens[0])

    try:
        session = onnxruntime_session(str(path), options, providers=["CPUExecutionProvider"])
        return measure(continued, generation.vocab_size, workload)
    except Exception as error:
        raise translated(error, "plain onnxruntime cannot run this model") from error
