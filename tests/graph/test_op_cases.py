"""Every op that is fused, with drawn options and feeds, against onnxruntime."""

from collections import Counter

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from edgeattn.graph.schemas import SCHEMAS
from opcases import GENERATORS, compare
from support import need_backend

each_op = pytest.mark.parametrize("generator", GENERATORS, ids=lambda each: each.__name__)


def assert_most_agree_fused(generator, seeds, backend):
    ways = Counter(compare(generator, seed, need_backend(backend)) for seed in seeds)
    del ways["onnxruntime refuses"]
    assert ways["fused"] >= max(0.7 * ways.total(), len(seeds) / 3), ways
    assert ways["fell back"] <= 1 + len(seeds) / 50, ways


@each_op
def test_a_sample_of_cases_gives_onnxruntimes_outputs(generator):
    assert_most_agree_fused(generator, range(60 if generator.__name__ == "group_query" else 25), "cpu")


@pytest.mark.slow
@each_op
@pytest.mark.parametrize(("backend", "count"), [("cpu", 2000), ("reference", 200), ("vulkan", 30)])
def test_the_grid_of_cases_gives_onnxruntimes_outputs(generator, backend, count):
    assert_most_agree_fused(generator, range(100, 100 + count), backend)


@pytest.mark.parametrize("op", SCHEMAS)
def test_all_that_onnxruntime_defines_of_an_op_is_known(op):
    domain, name = ("com.microsoft", op[3:]) if op.startswith("ms.") else ("", op)
    versions = [each for each in get_all_operator_schema() if (each.domain, each.name) == (domain, name)]
    if not versions:
        pytest.skip("this onnxruntime is older than the op")
    latest, ours = max(versions, key=lambda each: each.since_version), SCHEMAS[op]
    assert set(latest.attributes) <= set(ours.attributes.split())
    assert len(latest.inputs) <= ours.inputs
    assert len(latest.outputs) <= ours.outputs
