"""onnxruntime-genai, llama.cpp and ik_llama.cpp on the workload that `edgeattn bench` runs."""

import json
import os
import re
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
    flags = [*flags, *_tests("-pg", workload), "--no-warmup", "--progress"]
    log, totals, peak_nbytes = _llama_bench(program, gguf, workload, threads, flags)
    prompts, answers = (
        [when for line, when in log if f"2/2: {stage} run" in line] for stage in ("prompt", "generation")
    )
    seconds = [
        (answer - prompt, total - (answer - prompt))
        for prompt, answer, total in zip(prompts, answers, totals, strict=True)
    ]
    return BenchmarkRun.of(workload, seconds, peak_nbytes)


def run_ik_llama(
    program: Path, gguf: Path, workload: Workload, *, threads: int, flags: Sequence[str]
) -> BenchmarkRun:
    """Its llama-bench times the answer after a prompt. The library logs the time of all repeats' prompts."""
    flags = [*flags, *_tests("-gp", workload), "-v"]
    log, answers, peak_nbytes = _llama_bench(program, gguf, workload, threads, flags)
    *_, prompts = (
        m for line, _ in log if (m := re.search(r"prompt eval time = *([\d.]+) ms / *(\d+)", line))
    )
    prompt = float(prompts[1]) / 1e3 / int(prompts[2]) * workload.context
    return BenchmarkRun.of(workload, [(prompt, answer) for answer in answers], peak_nbytes)


def _tests(flag: str, workload: Workload) -> list[str]:
    return [part for each in (workload.warm_up, workload) for part in (flag, f"{each.context},{each.tokens}")]


def _llama_bench(
    program: Path, gguf: Path, workload: Workload, threads: int, flags: Sequence[str]
) -> tuple[list[tuple[str, float]], list[float], int]:
    """Each line of its log and when it came, the seconds of the last test's repeats, and its peak memory."""
    command = [program, "-m", gguf, "-t", threads, "-p", 0, "-n", 0, "-r", workload.repeats, "-o", "json"]
    pipe = subprocess.PIPE
    with subprocess.Popen([*map(str, command), *flags], stdout=pipe, stderr=pipe) as process:
        log = [(line.decode(errors="replace"), time.perf_counter()) for line in process.stderr]
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise Error(f"{program} failed: {log[-1][0].strip() if log else status}")
    return log, [each / 1e9 for each in json.loads(output)[-1]["samples_ns"]], usage.ru_maxrss * 1024
