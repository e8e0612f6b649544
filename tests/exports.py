"""The sample exports, and an ordinary NumPy loop that drives any session over one of them."""

import json

import numpy as np
import onnx

import graphs
from support import export

OPTIMUM_DECODERS = """
    optimum-bloom optimum-falcon optimum-gemma2 optimum-gemma2-eager optimum-gpt2 optimum-gpt2-eager
    optimum-gpt_neox optimum-llama optimum-llama-eager optimum-llama-fp16 optimum-llama-int8
    optimum-llama-int8-allmatmul optimum-llama-nopast optimum-llama-q4 optimum-mistral optimum-phi3
    optimum-phi3-longrope optimum-qwen2 optimum-qwen3 optimum1-gpt2-merged optimum1-llama
    optimum1-llama-merged dynamo-llama-opset18 dynamo-llama-opset23 genai011-llama-fp32-cuda
""".split()  # noqa: SIM905
GROUPED_DECODERS = """
    genai-gemma2-fp32 genai-gemma2-fullcache-fp32 genai-llama-fp16-cuda genai-llama-fp16-dml
    genai-llama-fp16-webgpu genai-llama-fp32 genai-llama-int4 genai-llama-tied-int4 genai-mistral-fp32
    genai-phi3-longrope-fp32 genai-qwen3-fp32 genai-qwen3-int4-webgpu genai011-llama-int4
    genai011-mistral-fp32
""".split()  # noqa: SIM905
DECODERS = OPTIMUM_DECODERS + GROUPED_DECODERS
CROSS_DECODERS = [
    f"optimum-{family}-{part}"
    for family in ("t5", "whisper")
    for part in ("decoder", "decoder-past", "merged")
]
ENCODERS = """
    optimum-bert optimum-bert-O2 optimum-vit optimum-t5-encoder optimum-whisper-encoder dynamo-mha-opset18
    dynamo-mha-opset23 dynamo-mha-nomask-opset23
""".split()  # noqa: SIM905
ALL = DECODERS + CROSS_DECODERS + ENCODERS
UNFUSED = "optimum-llama-int8-allmatmul"
_NOT_LOWERED = ("neox", "int8", "mha", "whisper", "t5-decoder", "t5-merged")
LOWERED = [name for name in ALL if not any(word in name for word in _NOT_LOWERED)]

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def path(name):
    return export(name) / "model.onnx"


def plain(name):
    """onnxruntime's own session, or one over the same graph in a form that it accepts."""
    model = onnx.load(path(name))
    if name == "genai-qwen3-int4-webgpu":
        model = _with_norms_outside(model)
    return graphs.plain(model)


def exactly(file):
    """The model, with matmuls that do not quantize their activations, for a close comparison."""
    model = onnx.load(file)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return model.SerializeToString()


def _with_norms_outside(model):
    make, nodes = onnx.helper.make_node, []
    for node in model.graph.node:
        for index in (0, 1) if node.op_type == "GroupQueryAttention" else ():
            x = node.input[index]
            nodes += [
                make("Constant", [], [f"{x}/heads"], value_ints=[0, 0, -1, 32]),
                make("Reshape", [x, f"{x}/heads"], [f"{x}/split"]),
                make(
                    "SimplifiedLayerNormalization",
                    [f"{x}/split", node.input[14 + index]],
                    [f"{x}/normed"],
                    epsilon=1e-6,
                ),
                make("Shape", [x], [f"{x}/shape"]),
                make("Reshape", [f"{x}/normed", f"{x}/shape"], [f"{x}/joined"]),
            ]
            node.input[index] = f"{x}/joined"
        if node.op_type == "GroupQueryAttention":
            del node.input[9:]
        nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def assert_close(name, result, expected, kv=None):
    """Graphs that quantize their activations amplify any difference, so those are judged by KL."""
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    assert result.shape == expected.shape
    if "int4" in name or "int8" in name:
        p, q = (x - np.log(np.exp(x).sum(axis=-1, keepdims=True)) for x in (expected, result))
        assert (np.exp(p) * (p - q)).sum(axis=-1).mean() < (1e-2 if "int8" in name else 2e-3)
    else:
        limit = 0.1 if kv == "int8" else 1e-2 if "fp16" in name or "webgpu" in name else 1e-4
        assert np.abs(result - expected).max() <= limit * np.abs(expected).max()


class Loop:
    """Feeds a decoder step by step, as a user's own generation code does."""

    def __init__(self, session, name, **constant):
        self.session, self.constant = session, constant
        self.ports = {each.name: each for each in session.get_inputs()}
        config = json.loads((export(name) / "config.json").read_text())
        self.head_dim = config.get("head_dim") or 16
        self.past, self.ids, self.mask = {}, None, None

    def feeds(self, ids, real=None):
        real = np.ones_like(ids) if real is None else real
        first = self.mask is None
        self.mask = real if first else np.concatenate([self.mask, real], axis=1)
        self.ids = ids if first else np.concatenate([self.ids, ids], axis=1)
        if not any(name.startswith("past") for name in self.ports):
            ids = self.ids
        known = {
            "input_ids": ids,
            "attention_mask": self.mask,
            "position_ids": np.maximum(self.mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :],
            "use_cache_branch": np.array([bool(self.past)]),
            **self.constant,
            **self.past,
        }
        return {
            name: known[name] if name in known else self._empty(port, len(ids))
            for name, port in self.ports.items()
        }

    def step(self, ids, real=None):
        """The logits of these tokens."""
        names = [each.name for each in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, self.feeds(ids, real)), strict=True))
        for name, present in outputs.items():
            if name.startswith("present") and len(present):
                self.past[name.replace("present", "past_key_values")] = present
        return outputs["logits"][:, -ids.shape[1] :]

    def _empty(self, port, batch):
        _, heads, tokens, dim = port.shape
        shape = (
            batch,
            heads,
            20 if "sliding" in str(tokens) else 0,
            dim if isinstance(dim, int) else self.head_dim,
        )
        return np.zeros(shape, _TYPES[port.type])
