"""onnxruntime-genai and llama.cpp on the workload that `edgeattn bench` runs."""

import json
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgeattn.bench.run import BenchmarkRun, Workload, measure
from edgeattn.errors import Error


def run_genai(folder: Path, vocab_size: int, workload: Workload, *, threads: int, **search) -> BenchmarkRun:
    """Past and present share one buffer, which is only as long as the workload."""
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    decoder = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": decoder}, "search": search}))
    model = genai.Model(config)

    def continued(prompt):
        parameters, length = genai.GeneratorParams(model), len(prompt) + workload.tokens + 1
        parameters.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt.astype(np.int32))
        while True:
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]

    return measure(continued, vocab_size, workload)


def run_llama(
    program: Path, gguf: Path, workload: Workload, *, threads: int, flags: Sequence[str]
) -> BenchmarkRun:
    """llama-bench times a prompt and its answer together, and says when it passes from one to the other.

    Its tests at a depth would read the prompt a second time, and keep a copy of the cache in its memory.
    """
    tests = [
        part for each in (workload.warm_up, workload) for part in ("-pg", f"{each.context},{each.tokens}")
    ]
    command = [program, "-m", gguf, "-t", threads, "-p", 0, "-n", 0, *tests, "-r", workload.repeats, *flags]
    command += ["--no-warmup", "--progress", "-o", "json"]
    with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        lines = [(line.decode(errors="replace"), time.perf_counter()) for line in process.stderr]
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise Error(f"{program} failed: {lines[-1][0].strip() if lines else status}")
    prompts, answers = (
        [when for line, when in lines if f"2/2: {stage} run" in line] for stage in ("prompt", "generation")
    )
    totals = json.loads(output)[-1]["samples_ns"]
    seconds = [
        (answer - prompt, total / 1e9 - (answer - prompt))
        for prompt, answer, total in zip(prompts, answers, totals, strict=True)
    ]
    return BenchmarkRun.of(workload, seconds, usage.ru_maxrss * 1024)
