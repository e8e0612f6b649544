"""Plain `verify` judges the cache that `load` would use."""

import json

import numpy as np

import edgeattn
from commands import edgeattn_here
from edgeattn.plugin import SimpleBackend
from edgeattn.plugin.reference import ReferenceBackend
from support import export


def test_an_int8_cache_that_costs_a_kl_below_two_hundredths_fails():
    class Coarse(SimpleBackend):
        name = "coarse-int8"

        def attention(self, q, k, v, spec):
            if spec.kv == "int8":
                step = np.abs(k).max(axis=-1, keepdims=True) / 17
                k = np.rint(k / step) * step
            return ReferenceBackend().attention(q, k, v, spec)

    edgeattn.register(Coarse())
    result = edgeattn_here("verify", export("optimum-llama"), "--backend", "coarse-int8", "--json")
    verdict = json.loads(result.stdout)
    assert (result.returncode, verdict["kv"]) == (1, "int8")
    assert 0.01 < max(stage["kl"] for stage in verdict["stages"]) < 0.02
