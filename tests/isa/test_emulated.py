"""`edgeattn check cpu` and the matmuls, on the instruction sets that this machine may lack."""

import json
import sys

import pytest

from edgeattn import testing
from emulation import PHONE, Build, case
from programs import HOST, run
from support import ROOT

ARM = [Build("aarch64", "gcc"), PHONE]
X86 = None if HOST == "x86_64" else "max"  # qemu's has AVX2, but no AVX-512

# The set that detection must pick: the builds, and qemu's name for the processor.
MACHINES = {
    "neon": (ARM, "cortex-a53"),
    "neon_dotprod": (ARM, "cortex-a76"),
    "neon_i8mm": (ARM, "max"),
    "avx512_vnni": ([Build("x86_64", "gcc", emulate_avx512=True)], X86),
    "avx2": ([Build("x86_64", "clang")], "max"),
}
CASES = [case(each, isa, id=f"{isa}-{each.compiler}") for isa in MACHINES for each in MACHINES[isa][0]]

# What differs between sets: tiles of every height, panels, page layouts, conversions and NaN.
SAMPLE = [
    "dense/ncnn-15-5-17-32",
    "dims-7-5/",
    "dims-80-80/int8",
    "queries_around_a_tile-2-5-13/int8",
    "last_query_sees_last_key-1-4/",
    "options-together/dense-decode",
    "nan_in_unused_slots-7-float16",
    "across_the_capacity-16-2",
    "truncated_tokens_are_gone-21-nan",
    "first_key_is_padding-other",
    "descales_differ_by_sequence_and_head-float8_e4m3fn/float32",
    "pool/*-16-7-5",
    "ageing/in_a_pool-16-7-5",
    "ageing/in_a_pool-64-64-64",
    "programs/every_op-int4+quantized/",
    "programs/every_op-int8+zeros/",
    "programs/decoder-int4+quantized/int8",
    "programs/recurrent_ops/",
]


def assert_conforms(workshop, build, isa, patterns):
    picks = [f"--only={pattern}" for pattern in patterns]
    report = json.loads(run(workshop.command(build, MACHINES[isa][1], "check", "cpu", "--json", *picks)))
    assert report["device"] == f"{build.architecture} with {isa}"
    assert report["passed"] == len(testing.cases(*patterns))


@pytest.mark.parametrize(("build", "isa"), CASES)
def test_a_sample_passes_on_the_set_that_detection_picks(workshop, build, isa):
    assert_conforms(workshop, build, isa, SAMPLE)


@pytest.mark.parametrize(("build", "isa"), CASES)
def test_matmuls_are_accurate_and_keep_their_bits(workshop, build, isa):
    assert run(workshop.python(build, MACHINES[isa][1], ROOT / "tests" / "matmuls.py")).strip() == isa


@pytest.mark.slow
@pytest.mark.parametrize("feature", sorted({each.feature for each in testing.cases()}))
@pytest.mark.parametrize(("build", "isa"), [x for x in CASES if (x.values[1], HOST) != ("avx2", "x86_64")])
def test_the_whole_kit_passes(workshop, build, isa, feature):
    assert_conforms(workshop, build, isa, [each.name for each in testing.cases() if each.feature == feature])


@pytest.mark.slow
def test_a_processor_without_avx2_gets_the_portable_kernels(workshop):
    output = run(workshop.command(Build("x86_64", "clang"), "Nehalem", "devices", "--json"))
    assert json.loads(output)[0]["devices"][0]["details"]["instruction sets"] == "portable"


DRAWS = """
import sys
import numpy as np
from edgeattn.text.options import settle
from edgeattn.text.sampling import Sampler

logits = np.random.default_rng(0).normal(0, 3, 2500).astype(np.float32)
for options in ({"temperature": 0}, {"top_k": 40}, {"top_p": 0.8}, {"min_p": 0.1}):
    draw = Sampler(settle({"temperature": 1, "seed": 1, **options}, {}, ()), np.empty(0, np.int32))
    print([draw(logits) for _ in range(20)])
assert not {"onnxruntime", "edgeattn.ort.bridge"} & sys.modules.keys()
"""


@pytest.mark.parametrize(
    ("build", "cpu"),
    [case(PHONE, "cortex-a53", id="neon"), case(Build("x86_64", "clang"), "Nehalem", id="without avx2")],
)
def test_the_sampler_draws_the_same_tokens_as_here(workshop, build, cpu):
    assert run(workshop.python(build, cpu, "-c", DRAWS)) == run([sys.executable, "-c", DRAWS])
