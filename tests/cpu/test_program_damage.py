"""A program comes from a file. Whatever is wrong with it or with a step is an error, before any C runs."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from edgeattn.errors import BadInput
from edgeattn.op import Rotation
from edgeattn.plugin import StepPlan
from edgeattn.program.fused import Lowered
from edgeattn.program.ops import Input, Join, MatMul
from edgeattn.program.weights import Files, Matrix, TensorRef
from edgeattn.testing import GuardedAllocator
from edgeattn.testing.samples import EveryOp
from sample_program import Interpreted, attending, compiled, error, new_pool

pytestmark = pytest.mark.native

NUMBERS = (0, 1, -1, 4, 8, 16, 31, 32, 64, 70, 2**20, 2**31, 2**32 + 70, 2**63, -(2**63), 2**64 + 16, 10**400)
WORDS = ("", "weights", "../weights", "\0", "uint8", "float16", "float32", "x", "indices", "rows", "gelu")


def places(data):
    """(container, key) of everything in it."""
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def damage(data, names, rng):
    """Mostly of the right type, so that it gets past the parser."""
    every = list(places(data))
    holder, key = rng.choice(every)
    match old := holder[key]:
        case _ if rng.random() < 0.3:
            holder[key] = json.loads(json.dumps(rng.choice([each[at] for each, at in every if at == key])))
        case bool():
            holder[key] = not old
        case int():
            holder[key] = rng.choice([old + 1, old - 1, old * 2, old // 2, rng.choice(NUMBERS)])
        case float():
            holder[key] = rng.choice([float("nan"), float("inf"), -old, *NUMBERS])
        case str() | None:
            holder[key] = rng.choice([*names, *WORDS])
        case list() if old and rng.random() < 0.5:
            old.append(old[0])
        case _:
            del holder[key]


@pytest.mark.parametrize("count", [100, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_program_is_refused_or_runs_within_its_memory(bits, count, tmp_path):
    sample, rng = EveryOp(bits, wide=40, quantizes=bits == 4), random.Random(bits)
    (tmp_path / "weights").write_bytes(sample.files.constants)
    files, pool, host = Files(tmp_path, sample.files.constants, ["weights"]), new_pool(), sample.host(3)
    text = Lowered.of(sample.program(), b"").json
    if bits != 4:  # what is read from a file is a copy, around which a sanitizer sees every byte
        text = text.replace(b'"file": ""', b'"file": "weights"')
    agreed = []
    for _ in range(count):
        data, allocator = json.loads(text), GuardedAllocator()
        for _ in range(rng.choice([1, 1, 2, 3])):
            damage(data["routines"][0], list(sample.ops), rng)
        try:
            program = Lowered(json.dumps(data).encode(), b"").program()
            with compiled(program, files, allocators=(allocator, allocator)) as executable:
                results = executable.run(0, host, [attending(pool, 3)])
        except BadInput as refusal:
            assert "\n" not in str(refusal)
        else:
            right = Interpreted(program, files).run(0, host, [attending(pool, 3)])
            agreed.append(all(error(results[name], right[name]) < 0.2 for name in right))
        allocator.verify()
        assert allocator.peak < 2**20
    assert count / 20 < len(agreed) < count / 2
    assert np.mean(agreed) > 0.7  # a wrong offset makes weights that overflow a float32


def test_a_few_joins_cannot_ask_for_terabytes():
    sample = EveryOp(32)
    sample.ops = {"0": Input("x", 70)}
    sample.ops |= {str(at + 1): Join(((str(at), 0, 70 * 9**at),) * 9) for at in range(7)}
    with pytest.raises(BadInput, match="contradicts itself at '2'"):
        compiled(sample.program(["7"]), sample.files)


@pytest.mark.parametrize(
    ("outputs", "matmuls", "message"),
    [(10**6, 1, "outside the program's constants"), (100, 99, "in files of")],
)
def test_weights_cannot_be_much_larger_than_their_files(outputs, matmuls, message):
    sample, allocator = EveryOp(32), GuardedAllocator()
    sample.ops = {"x": Input("x", 70)}
    for at in range(matmuls):
        matrix = Matrix(TensorRef("", 4 * at, "float32", (outputs, 70)), 70, 0, outputs)
        sample.ops[str(at)] = MatMul("x", (matrix,))
    with pytest.raises(BadInput, match=message):
        compiled(sample.program(["0"]), sample.files, allocators=(allocator, allocator))
    assert not allocator.allocations


def sequence(step, **changes):
    return replace(step, plan=StepPlan((step.plan.sequences[0]._replace(**changes),)))


def spec(step, **changes):
    return replace(step, spec=replace(step.spec, **changes))


def angles(*shape, dtype=np.float32):
    return Rotation(np.ones(shape, dtype), np.ones(shape, dtype))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"indices": np.array([0, 48, 1])}, "48 is outside a table of the model that has 48 rows"),
        ({"indices": np.array([0, -49, 1])}, "-49 is outside"),
        ({"indices": np.array([0, 2**64 - 1, 1], np.uint64)}, "is outside"),
        ({"indices": np.zeros(3)}, "not indices"),
        ({"indices": np.zeros(4, int)}, "4 rows meet 3 tokens"),
        ({"rows": np.array([3])}, "3 is outside"),
        ({"x": np.zeros((3, 71))}, "not rows of 70 numbers"),
        ({"x": np.full((3, 70), "a")}, "not rows of 70 numbers"),
        ({"x": None}, "reads 'x', which nothing gives"),
        (lambda step: replace(step, layers={0: 2}), "does not fit its cache"),
        (lambda step: replace(step, layers={1: 0}), "does not fit its cache"),
        (lambda step: spec(step, heads=8), "does not fit its cache"),
        (lambda step: spec(step, rotation=angles(2, 3)), "a float32 row for each token"),
        (lambda step: spec(step, rotation=angles(3, 3, dtype=np.float16)), "a float32 row for each token"),
        (lambda step: spec(step, rotation=angles(3, 6)), "turns 12 channels of a head of 10"),
        (lambda step: spec(step, mask=np.ones((1, 1, 3, 2), bool)), "does not cover"),
        (lambda step: sequence(step, length=65), "does not fit a sequence of 65"),
        (lambda step: sequence(step, length=2), "does not fit a sequence of 2"),
        (lambda step: sequence(step, pages=np.array([5], np.int32)), "not among the 5"),
        (lambda step: sequence(step, pages=np.array([-1], np.int32)), "not among the 5"),
    ],
)
def test_a_step_that_does_not_fit_is_refused_and_the_next_one_works(given, message):
    sample = EveryOp(4, wide=40)
    host, step = sample.host(3), attending(new_pool(), 3)
    wrong = (host, [given(step)]) if callable(given) else (host | given, [step])
    with compiled(sample.program(), sample.files) as executable:
        right = executable.run(0, host, [step])["head"]
        with pytest.raises(BadInput, match=message):
            executable.run(0, *wrong)
        np.testing.assert_array_equal(executable.run(0, host, [step])["head"], right)
