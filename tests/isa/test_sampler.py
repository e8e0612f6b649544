"""The sampler on processors that this machine is not."""

import sys

import pytest

from emulation import Build
from programs import run

DRAWS = """
import sys
import numpy as np
from edgeattn.text.options import settle
from edgeattn.text.sampling import Sampler

logits = np.random.default_rng(0).normal(0, 3, 2500).astype(np.float32)
for options in ({"temperature": 0}, {"top_k": 40}, {"top_p": 0.8}, {"min_p": 0.1}):
    draw = Sampler(settle({"temperature": 1, "seed": 1, **options}, {}, ()), np.empty(0, np.int32))
    print([draw(logits) for _ in range(20)])
assert not {"onnxruntime", "edgeattn.runtime.bridge"} & sys.modules.keys()
"""


@pytest.mark.parametrize(
    ("build", "cpu"),
    [(Build("aarch64", "gcc"), "cortex-a53"), (Build("x86_64", "clang"), "Nehalem")],
    ids=["neon", "without avx2"],
)
def test_a_seed_draws_the_same_tokens_as_here(workshop, build, cpu):
    assert run(workshop.python(build, cpu, "-c", DRAWS)) == run([sys.executable, "-c", DRAWS])
