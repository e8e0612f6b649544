import json
import os
from xml.etree import ElementTree

import pytest

import exports
import gpus
from commands import assert_mistake, edgeattn_here
from edgeattn.bench.profile import profile
from edgeattn.bench.results import in_turns, with_spread
from edgeattn.bench.run import BenchmarkRun, Workload, apart, measure
from edgeattn.errors import Error, OutOfMemory
from edgeattn.graph import fuse_decoder
from edgeattn.program.fused import Fused

QUICK = ("--backend", "cpu", "--kv", "int8", "--rounds", 1, "--tokens", 4, "--threads", 1)


def test_it_measures_beside_onnxruntime_and_draws_and_profiles(folder, tmp_path):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "speed.svg"
    result = edgeattn_here("bench", folder, *QUICK, "--context", 70, "--profile", "--plot", picture, "--json")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert [(each["contender"], each["context"]) for each in found["results"]] == [
        ("cpu int8", 70),
        ("onnxruntime", 70),
    ]
    assert all(
        each["prefill"] > 0 < each["decode"] and each["peak_nbytes"] > 2**20 for each in found["results"]
    )
    (times,) = found["profiles"].values()
    for phase in (times["prefill"], times["decode"]):
        assert phase["host"]["attend"] > 0 < phase["host"]["matmul"] and not phase["device"]
    assert times["weight_nbytes"] > 0 < times["cache_nbytes"]
    words = {each.text for each in ElementTree.parse(picture).iter()}
    assert {"cpu int8", "onnxruntime", "Decode, tokens/s"} <= words


def profiled(name, backend, folder):
    fuse_decoder(exports.path(name), folder)
    found = profile(Fused.read(folder), Workload(9, 2), backend=backend, kv="int8", threads=1)
    return found.prefill, found.decode


def test_a_graph_that_runs_in_onnxruntime_is_profiled_by_its_nodes(tmp_path):
    for phase in profiled("genai-llama-fp32", "reference", tmp_path):
        assert phase.host["FusedAttention"] > 0 and not phase.device


def test_a_model_on_a_gpu_is_profiled_by_its_kernels(tmp_path):
    for phase in profiled("genai-llama-fp32", gpus.need("vulkan").name, tmp_path):
        assert phase.device["matmul"] > 0 < phase.device["flash"] and not phase.host


def test_the_table_has_a_ratio_to_onnxruntime(folder):
    result = edgeattn_here("bench", folder, *QUICK, "--context", 8)
    _, _, ours, plain = (line.replace(",", "").split() for line in result.stdout.splitlines())
    assert (ours[:3], plain[:2], plain[3]) == (["8", "cpu", "int8"], ["8", "onnxruntime"], "1.00x")
    assert float(ours[4][:-1]) == pytest.approx(float(ours[3]) / float(plain[2]), rel=0.02, abs=0.01)


def test_a_spread_is_shown_only_for_several_rounds():
    assert [with_spread(each) for each in ([12.34], [900, 1000, 1300])] == ["12.3", "1,000 ±20%"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--context", 10**6), ("1000000", "limit")),
        (("--context", 0), ("context", "0")),
        (("--rounds", 0), ("rounds", "0")),
        (("--backend", "abacus"), ("abacus",)),
        (("--plot", "speed.doc"), ("speed.doc", ".png")),
        (("--plot", "no/such/folder/speed.png"), ("folder that exists",)),
    ],
)
def test_a_mistake_is_told_before_anything_is_measured(folder, flags, words):
    assert_mistake(edgeattn_here("bench", folder, *flags), *words)


def test_a_run_reads_the_whole_context_and_then_decodes_that_many_tokens():
    answers = []

    def continued(prompt):
        answers.append([len(prompt), 0])
        while True:
            answers[-1][1] += 1
            yield 0

    measure(continued, 100, Workload(2000, 7))
    assert answers == [[64, 1 + 4], [2000, 1 + 7]]


def test_one_that_fails_keeps_its_reason_while_the_others_take_their_turns():
    turns = []

    def sturdy(workload):
        turns.append(workload.context)
        return BenchmarkRun(len(turns), 1, None)

    def frail(workload):
        if workload.context > 1:
            raise OutOfMemory("too long")
        return BenchmarkRun(1, 1, 5)

    results = in_turns(
        {"frail": frail, "sturdy": sturdy}, [Workload(1, 1), Workload(2, 1)], 3, lambda *_: None
    )
    assert turns == [1, 2] * 3
    assert [(each.failure, each.prefill_rates) for each in results] == [
        (None, [1, 1, 1]),
        (None, [1, 3, 5]),
        ("too long", []),
        (None, [2, 4, 6]),
    ]


def test_a_process_that_dies_is_an_error():
    with pytest.raises(Error, match="code 9"):
        apart(os._exit, 9)
