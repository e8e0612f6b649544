"""Feeds, against the host graph that they stand in for, run by onnxruntime."""

import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import edgeattn_models
import exports
import phone
from checkpoints import FAMILIES, write_checkpoint
from edgeattn.errors import BadInput
from edgeattn.graph.decoder import fuse
from edgeattn.graph.feeds import derive_feeds
from edgeattn.graph.feeds.tables import fit_waves
from edgeattn.program import manifest as names
from edgeattn.program.feeds import Feeder, Feeds, Indices, Table, Wave
from edgeattn.program.fused import Lowered
from edgeattn.program.manifest import Generation, Manifest
from edgeattn.program.ops import Attend, Gather, Input, Program, Routine
from edgeattn.program.typed import parse
from edgeattn.program.weights import Constants, Files, Matrix, TensorRef
from edgeattn_models.loading.prepared import PreparedFolder
from test_release_1 import MODELS, stored

NO_FILES = Files(Path(), b"")
FACTORS = {"short_factor": [1.0, 1.5] * 4, "long_factor": [3.0, 9.0] * 4}
ROPES = {
    "dynamic": {"factor": 2.0},
    "linear": {"factor": 3.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": FACTORS | {"factor": 4.0, "original_max_position_embeddings": 40},
    "proportional": {"partial_rotary_factor": 0.5},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 128},
}
QUICK = ("optimum-llama-fp16", "optimum1-gpt2-merged", "dynamo-llama-opset23", "genai-phi3-longrope-fp32")
EXPORTS = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in exports.DECODERS
    if name in exports.LOWERED
]


def assert_as_host(lowered, manifest, feeds, tolerance=1e-6):
    """At the first positions, around a block's end and the switch, and at the last ones."""
    files = Files(Path(manifest.weights_folder), lowered.constants, manifest.weights)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(files.folder)
    )
    host = onnxruntime.InferenceSession(files.read(lowered.program().routines[0].host).tobytes(), options)
    feeder = Feeder(parse(Feeds, json.loads(json.dumps(asdict(feeds)))), files)
    context, switch = manifest.context_length or 131072, manifest.generation.rope_switch
    for length in (context, *((switch, switch + 1) if switch else ())):
        for first, count in ((0, 1), (0, min(length, 70)), (length - 7, 7), (length - 1, 1)):
            ids, rows, positions = np.arange(count) * 3 + 5, np.array([count - 1]), np.arange(count) + first
            known = {names.INPUT_IDS: ids[None], names.ROWS: rows, names.LENGTH: np.array(length)}
            known |= dict.fromkeys([names.POSITIONS, names.POSITION_IDS], positions[None])
            expected = host.run(None, {each.name: known[each.name] for each in host.get_inputs()})
            fed = feeder(ids, [(first, count, length > (switch or context))], rows)
            assert fed.keys() == {each.name for each in host.get_outputs()}
            for port, wanted in zip(host.get_outputs(), expected, strict=True):
                found = fed[port.name]
                assert found.dtype == wanted.dtype and found.flags.c_contiguous
                np.testing.assert_allclose(found.ravel(), wanted.ravel(), rtol=0, atol=tolerance)


def assert_has_waves(fused, tolerance=1e-6):
    feeds = fused.manifest.generation.feeds
    assert all(isinstance(each, Wave) for each in (*feeds.angles.values(), *feeds.beyond.values()))
    assert_as_host(fused.lowered, fused.manifest, feeds, tolerance)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_that_lowers_is_fed_what_its_host_graph_gives(name):
    assert_has_waves(fuse(exports.path(name)), 1e-3 if "fp16" in name or "webgpu" in name else 1e-6)


@pytest.mark.parametrize("kind", [*FAMILIES, *ROPES])
def test_a_converted_model_of_each_family_and_rope_keeps_only_frequencies(kind, tmp_path):
    settings = {"rope_scaling": ROPES[kind] | {"rope_type": kind}} if kind in ROPES else {}
    original = write_checkpoint(tmp_path / "original", "llama" if settings else kind, **settings)
    assert_has_waves(fuse(edgeattn_models.convert(original, tmp_path, weights="float32")))


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_of_format_1_gets_feeds_once(name, monkeypatch):
    first = PreparedFolder(stored(name) / "prepared", None).read(None).fused
    assert_has_waves(first)
    for slow in ("graph.feeds.derive_feeds", "graph.format1.with_quantization"):
        monkeypatch.setattr(f"edgeattn.{slow}", None)
    monkeypatch.setattr("edgeattn_models.loading.prepared._smoothing", None)
    assert PreparedFolder(stored(name) / "prepared", None).read(None).fused == first


def test_a_folder_of_format_1_gets_feeds_with_neither_onnx_nor_onnxruntime(tmp_path):
    environment = phone.environment(tmp_path / "lacking") | {"EDGEATTN_CACHE": str(tmp_path / "cache")}
    (tmp_path / "lacking" / "onnxruntime.py").write_text("raise ModuleNotFoundError")
    code = """if True:
        import pathlib, sys
        from edgeattn_models.loading.prepared import PreparedFolder
        assert PreparedFolder(pathlib.Path(sys.argv[1]), None).read(None).fused.manifest.generation.feeds
    """
    subprocess.run([sys.executable, "-c", code, stored("llama") / "prepared"], env=environment, check=True)


# Host graphs written by hand. Each makes `angles` (1, tokens, 2), or `cos` and `sin`, and perhaps `index`.

ANGLES = "angles = Mul (column, frequencies)"
CONSTANTS = {
    "frequencies": np.float32([0.9, 0.013]),
    "slow": np.float32([0.3, 0.001]),
    "third": np.float32(1 / 3),
    "half": np.float32(0.5),
    "zero": 0,
    "one": 1,
    "n": 32,
    "m": 400,
    "start": [0],
    "first": [1],
    "last": [-1],
    "two": [2],
    "many": [1000],
    "end": [2**62],
    "flat": [1, -1, 1],
    "cosines": np.cos(np.outer(np.arange(432), [0.9, 0.013, 0.5])).astype(np.float32),
    "sines": np.sin(np.outer(np.arange(432), [0.9, 0.013, 0.5])).astype(np.float32),
    "noise": np.random.default_rng(0).normal(size=(432, 3)).astype(np.float32),
}
LOOK_UP = "cos = Gather (cosines, at)  sin = Gather (sines, at)"
PROVED = {
    "plain": ANGLES,
    "halved positions": "x = Mul (half, column)  angles = Mul (x, frequencies)",
    "an offset": f"{ANGLES}  index = Add (position_ids, one)",
    "a reshape": "x = Reshape (real, flat)  angles = Mul (x, frequencies)",
    "an expand": """shape = Shape (column)  x = Expand (frequencies, shape)  angles = Mul (column, x)""",
    "all tokens sliced": "x = Slice (column, start, end, first)  angles = Mul (x, frequencies)",
    "doubles": """x = Cast <to = 11> (column)  f = Cast <to = 11> (frequencies)  y = Mul (x, f)
        angles = Cast <to = 1> (y)""",
    "a switch": "long = Greater (length, n)  f = Where (long, slow, frequencies)  angles = Mul (column, f)",
    "dynamic within the context": """top = ReduceMax <keepdims = 0> (position_ids)  most = Max (top, m)
        x = Cast <to = 1> (most)  f = Div (frequencies, x)  angles = Mul (column, f)""",
    "exact tables": f"at = Identity (position_ids)  {LOOK_UP}",
    "noise, from further down beyond the switch": """long = Greater (length, n)  skip = Where (long, n, zero)
        at = Add (position_ids, skip)  x = Gather (noise, at)  cos = Slice (x, start, two, last)
        y = Gather (sines, at)  sin = Slice (y, start, two, last)""",
}
UNPROVED = {
    "rounded twice": "x = Mul (column, third)  angles = Mul (x, frequencies)",
    "in float16": "x = Cast <to = 10> (column)  y = Cast <to = 1> (x)  angles = Mul (y, frequencies)",
    "a phase": "x = Mul (column, frequencies)  angles = Add (x, half)",
    "angles of ids": "x = Cast <to = 1> (input_ids)  y = Unsqueeze (x, last)  angles = Mul (y, frequencies)",
    "a sum over tokens": "x = CumSum (column, one)  angles = Mul (x, frequencies)",
    "the first tokens": "x = Slice (column, start, many, first)  angles = Mul (x, frequencies)",
    "the first token": "x = Gather <axis = 1> (column, start)  angles = Mul (x, frequencies)",
    "tokens reversed": "x = Slice (column, last, end, first, last)  angles = Mul (x, frequencies)",
    "tokens joined": """x = Concat <axis = 1> (column, column)  y = Slice (x, start, first, first)
        angles = Mul (y, frequencies)""",
    "tokens summed": "x = MatMul (real, column)  angles = Mul (x, frequencies)",
    "tokens last": "x = Mul (column, frequencies)  angles = Transpose <perm = [0, 2, 1]> (x)",
    "the token count": f"{ANGLES}  s = Shape (input_ids)  c = Gather (s, one)  index = Mul (input_ids, c)",
    "the last position": f"{ANGLES}  top = ReduceMax (position_ids)  index = Max (position_ids, top)",
    "another switch": """k = Add (n, one)  long = Greater (length, k)  f = Where (long, slow, frequencies)
        angles = Mul (column, f)""",
    "a switch by position": """x = Unsqueeze (position_ids, last)  long = GreaterOrEqual (x, n)
        f = Where (long, slow, frequencies)  angles = Mul (column, f)""",
    "an index that switches": f"""{ANGLES}  long = Greater (length, n)  k = Where (long, one, zero)
        index = Add (input_ids, k)""",
    "clamped positions": f"at = Min (position_ids, n)  {LOOK_UP}",
    "rows from the table's end": f"at = Sub (position_ids, one)  {LOOK_UP}",
    "a table of ids": f"at = Identity (input_ids)  {LOOK_UP}",
    "a huge value": "s = Concat <axis = 0> (many, many, many, first, first)  angles = Expand (column, s)",
}


def by_hand(text, **ops):
    text += "" if "cos =" in text else "  cos = Cos (angles)  sin = Sin (angles)"
    text += "" if "index =" in text else "  index = Identity (input_ids)"
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (int64[1, T] input_ids, int64[1, T] position_ids, int64 "{names.LENGTH}")
            => (float[] cos, float[] sin, int64[] index) {{
            length = Identity ("{names.LENGTH}")
            real = Cast <to = 1> (position_ids)  column = Unsqueeze (real, last)  {text}
        }}""")
    for name, each in CONSTANTS.items():
        value = onnx.numpy_helper.from_array(np.asarray(each))
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
    constants = Constants()
    table = Matrix(constants.add(CONSTANTS["noise"]), 3, 0, 432)
    ops = {"x": Gather((table,), "index"), "y": Attend("x", 0, angles=("cos", "sin"))} | ops
    program = Program((Routine(ops, {}, constants.add(np.frombuffer(model.SerializeToString(), np.uint8))),))
    generation = Generation("logits", 256, mixes_sequences=False, rope_switch=32)
    manifest = Manifest((), (), (), (), (), context_length=400, generation=generation)
    return Lowered.of(program, bytes(constants.data)), manifest


@pytest.mark.parametrize("form", PROVED)
def test_other_spellings_get_feeds(form):
    model = by_hand(PROVED[form])
    feeds = derive_feeds(*model)
    assert isinstance(feeds.angles["cos"], Table) == ("noise" in form)
    assert_as_host(*model, feeds)


@pytest.mark.parametrize("form", UNPROVED)
def test_a_near_miss_gets_no_feeds(form):
    assert derive_feeds(*by_hand(UNPROVED[form])) is None


@pytest.mark.parametrize("op", [Input("cos", 2), Attend("x", 0, mask="cos"), Gather(("x",), "index")])
def test_a_program_that_needs_more_of_its_host_gets_no_feeds(op):
    assert derive_feeds(*by_hand(ANGLES, z=op)) is None


def tables(dtype, rounds, rows=40_000, scale=1.0):
    frequencies = (5e5 ** -np.linspace(0, 1, 8, endpoint=False)).astype(np.float32 if rounds else np.float64)
    angles = np.outer(np.arange(rows, dtype=frequencies.dtype), frequencies)
    return frequencies, *((wave(angles) * scale).astype(dtype) for wave in (np.cos, np.sin))


@pytest.mark.parametrize("scale", [1.0, 1.19])
@pytest.mark.parametrize("rounds", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_long_table_gives_its_frequencies_back(dtype, rounds, scale):
    frequencies, cos, sin = tables(dtype, rounds, scale=scale)
    wave, _ = fit_waves(cos, sin)
    np.testing.assert_allclose(
        wave.frequencies, frequencies, rtol=0, atol=float(np.finfo(dtype).eps) / 40_000
    )


@pytest.mark.parametrize("error", [2e-6, np.nan])
@pytest.mark.parametrize("row", [0, 4097, 4999])
def test_a_table_with_one_other_cell_is_not_replaced(row, error):
    _, cos, sin = tables("float32", rounds=True, rows=5000)
    sin[row, 5] += error
    assert fit_waves(cos, sin) is None


def test_a_position_s_angles_are_the_same_bits_however_they_are_asked_for():
    short, long = Wave("cos", (1.0, 0.37, 0.001)), Wave("cos", (0.5, 0.1, 0.0), 1.2)
    feeder = Feeder(Feeds({"at": Indices("positions", 2)}, {"cos": short}, {"cos": long}), NO_FILES)
    rng, ids = np.random.default_rng(0), np.zeros(0, np.int64)
    whole = [feeder(ids, [(0, 5000, beyond)], ids)["cos"] for beyond in (False, True)]
    for _ in range(200):
        spans = [
            (*rng.integers((0, 1), (4900, 40)).tolist(), rng.random() < 0.5)
            for _ in range(rng.integers(1, 4))
        ]
        fed = feeder(ids, spans, ids)
        assert fed["cos"].tobytes() == b"".join(whole[side][at : at + n].tobytes() for at, n, side in spans)
        assert fed["at"].tolist() == [at + 2 + k for at, n, _ in spans for k in range(n)]


def test_a_table_is_read_at_load_and_ends_where_it_ends(tmp_path):
    CONSTANTS["noise"].tofile(tmp_path / "table")
    feeds = Feeds({}, {"cos": Table(TensorRef("table", 0, "float32", (432, 3)), 2)})
    feeder, ids = Feeder(feeds, Files(tmp_path, b"", ["table"])), np.zeros(1, np.int64)
    (tmp_path / "table").write_bytes(b"")
    np.testing.assert_array_equal(feeder(ids, [(431, 1, False)], ids)["cos"], CONSTANTS["noise"][431:, :2])
    with pytest.raises(BadInput, match="angles for 432 tokens, not 433"):
        feeder(ids, [(432, 1, False)], ids)


WAVE, CELLS = Wave("cos", (1.0,)), TensorRef("", 0, "float32", (8, 2))


@pytest.mark.parametrize(
    "feeds",
    [
        Feeds({"a": Indices("ids", 2**63)}),
        Feeds({"a": Indices("ids")}, {"a": WAVE}),
        Feeds({}, {"a": WAVE}, {"b": WAVE}),
        Feeds({}, {"a": WAVE}, {"a": Wave("cos", (1.0, 2.0))}),
        Feeds({}, dict.fromkeys(map(str, range(1000)), WAVE)),
        *(Feeds({}, {"a": Wave("cos", each)}) for each in ((), (np.nan,), (10**400,), (1.0,) * 1000)),
        *(Feeds({}, {"a": Table(CELLS, pairs)}) for pairs in (-1, 0, 3)),
        *(Feeds({}, {"a": Table(replace(CELLS, shape=x), 2)}) for x in ((2**40, 2), (-8, 2), (16,))),
        *(Feeds({}, {"a": Table(replace(CELLS, offset=each), 2)}) for each in (-4, 4)),
        Feeds({}, {"a": Table(replace(CELLS, file="elsewhere"), 2)}),
    ],
)
def test_damaged_feeds_are_refused(feeds):
    with pytest.raises(BadInput, match="prepare the model again"):
        Feeder(feeds, Files(Path(), bytes(64)))
