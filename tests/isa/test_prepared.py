"""A prepared decoder on Arm's own Python, which has a phone's packages and so no onnxruntime."""

import json

import numpy as np
import pytest

import edgeattn
from chatmodels import write_chat_model
from commands import edgeattn_here
from emulation import PHONE
from programs import run

IDS = np.random.default_rng(0).integers(8, 250, 13).tolist()
FEED = """
import json, sys
sys.modules["onnxruntime"] = None  # where the machine itself is Arm, this is its Python
import edgeattn

ids, logits = json.loads(sys.argv[2]), []
for slices in ([ids], [[token] for token in ids]):  # in a model each, so that no prefix is reused
    with edgeattn.load(sys.argv[1], backend="cpu", threads=2) as model:
        assert model.report.whole_model, model.report
        logits.append([*map(model.conversation().feed, slices)][-1].tolist())
print(json.dumps(logits))
"""


@pytest.mark.parametrize(
    "cpu", ["max", *(pytest.param(each, marks=pytest.mark.slow) for each in ("cortex-a53", "cortex-a76"))]
)
def test_it_gives_this_machine_s_logits_and_the_same_bits_token_by_token(workshop, tmp_path, cpu):
    original, prepared = write_chat_model(tmp_path / "original"), tmp_path / "prepared"
    assert edgeattn_here("prepare", original, "-o", prepared, "--weights", "int4").returncode == 0
    with edgeattn.load(prepared, backend="cpu") as model:
        here = model.conversation().feed(IDS)
    command = workshop.python(PHONE, cpu, "-c", FEED, prepared, json.dumps(IDS))
    whole, singly = np.array(json.loads(run(command)))
    np.testing.assert_array_equal(singly, whole)
    # Activations and the cache are quantized to int8, where a last bit can move a value by a whole step.
    assert np.linalg.norm(whole - here) < 0.03 * np.linalg.norm(here)
