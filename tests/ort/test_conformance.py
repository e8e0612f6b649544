"""The onnx package's own cases for its Attention op."""

import numpy as np
import pytest
from onnx.backend.test.case import node
from onnx.backend.test.case.node import attention  # noqa: F401  importing it makes the cases

import edgeattn

CASES = [case for case in node._NodeTestCases if len(case.model.graph.node) == 1 and "attention" in case.name]


def test_the_cases_are_there():
    assert len(CASES) >= 93


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_case_passes_and_is_fused_unless_it_asks_for_the_scores(case):
    session = edgeattn.InferenceSession(case.model.SerializeToString(), backend="cpu", threads=1)
    assert session.report.fused == (len(case.model.graph.node[0].output) < 4)
    for inputs, outputs in case.data_sets:
        names = (each.name for each in session.get_inputs())
        results = session.run(None, dict(zip(names, inputs, strict=True)))
        for result, expected in zip(results, outputs, strict=True):
            assert result.dtype == expected.dtype
            rtol = (
                max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            )  # as onnx's runner
            np.testing.assert_allclose(
                np.asarray(result, np.float64), expected.astype(np.float64), rtol, case.atol
            )
