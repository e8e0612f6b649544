"""A decoder of one layer with a past and no position_ids, which counts its positions as it is told to."""

import numpy as np
import onnx

POSITIONS = 1024
_CONSTANTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "three": 3,
    "start": [0],
    "second": [1],
    "last": [-1],
    "end": [2**62],
    "split": [0, 0, 2, 16],
    "joined": [0, 0, 32],
    "unit": np.float32(1),
    "scale": np.float32(0.25),
    "seen": np.float32(0),
    "hidden": np.float32(-np.inf),
}
_WEIGHTS = {"words": (50, 32), "places": (POSITIONS + 2, 32), "head": (32, 50)}
_WEIGHTS |= dict.fromkeys(["wq", "wk", "wv", "wo"], (32, 32))
_GRAPH = """<ir_version: 9, opset_import: ["": 18]>
    g (int64[B, T] input_ids, int64[B, L] attention_mask,
       float[B, 2, P, 16] "past_key_values.0.key", float[B, 2, P, 16] "past_key_values.0.value")
    => (float[B, T, 50] logits, float[B, 2, L, 16] "present.0.key", float[B, 2, L, 16] "present.0.value") {{
        mask = Identity (attention_mask)
        pasts = Shape <start = 2, end = 3> ("past_key_values.0.key")  past = Squeeze (pasts, start)
        counts = Shape <start = 1> (input_ids)  count = Squeeze (counts, start)  length = Add (past, count)
        {positions}
        word = Gather (words, input_ids)  place = Gather (places, at)  x = Add (word, place)
        q1 = MatMul (x, wq)  q2 = Reshape (q1, split)  q = Transpose <perm = [0, 2, 1, 3]> (q2)
        k1 = MatMul (x, wk)  k2 = Reshape (k1, split)  k = Transpose <perm = [0, 2, 1, 3]> (k2)
        v1 = MatMul (x, wv)  v2 = Reshape (v1, split)  v = Transpose <perm = [0, 2, 1, 3]> (v2)
        "present.0.key" = Concat <axis = 2> ("past_key_values.0.key", k)
        "present.0.value" = Concat <axis = 2> ("past_key_values.0.value", v)
        keys = Range (zero, length, one)  queries = Range (past, length, one)
        column = Unsqueeze (queries, last)
        visible = LessOrEqual (keys, column)  distance = Cast <to = 1> (keys)  slope = Mul (distance, scale)
        causal = Where (visible, {bias}, hidden)
        kt = Transpose <perm = [0, 1, 3, 2]> ("present.0.key")  dots = MatMul (q, kt)
        scaled = Mul (dots, scale)
        scores = Add (scaled, causal)  weights = Softmax <axis = -1> (scores)
        y1 = MatMul (weights, "present.0.value")  y2 = Transpose <perm = [0, 2, 1, 3]> (y1)
        y3 = Reshape (y2, joined)  y4 = MatMul (y3, wo)  y = Add (x, y4)  logits = MatMul (y, head)
    }}"""


def write_decoder(folder, positions, alibi=False):
    """`positions` makes `at` (1, tokens), from `mask`, `past`, `count` and `length`."""
    model = onnx.parser.parse_model(_GRAPH.format(positions=positions, bias="slope" if alibi else "seen"))
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in _WEIGHTS.items()}
    for name, each in (_CONSTANTS | weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(each), name))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"
