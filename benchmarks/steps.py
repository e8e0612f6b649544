"""One step of several layers, append included, as each runtime does it. Every one gets the same tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import edgeattn

Step = Callable[[], np.ndarray]
"""Runs the step from the same past each time, and gives the last layer's (tokens, heads, dim)."""


@dataclass(frozen=True)
class StepShape:
    heads: int
    kv_heads: int
    dim: int
    tokens: int
    keys: int
    """After the step."""
    layers: int = 8

    def __str__(self) -> str:
        return f"{self.heads}/{self.kv_heads}/{self.dim}"

    @property
    def past(self) -> int:
        return self.keys - self.tokens

    @property
    def multiply_adds(self) -> float:
        return self.layers * self.heads * self.tokens * (self.past + (self.tokens + 1) / 2) * 2 * self.dim

    @cached_property
    def tensors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The step's queries, and all keys and values, as (tokens, heads, dim)."""
        normal = np.random.default_rng(0).standard_normal
        kv_shape = (self.keys, self.kv_heads, self.dim)
        return normal((self.tokens, self.heads, self.dim), "f"), normal(kv_shape, "f"), normal(kv_shape, "f")


def edgeattn_step(shape: StepShape, kv: str, threads: int = 1) -> tuple[Step, int]:
    """Also the bytes of the cache."""
    q, k, v = shape.tensors
    manager = edgeattn.CacheManager(
        layers=shape.layers,
        kv_heads=shape.kv_heads,
        head_dim=shape.dim,
        kv=kv,
        backend="cpu",
        threads=threads,
    )
    cache, past = manager.new(), shape.past
    with manager.step([(cache, past)]) as filling:
        for layer in range(shape.layers):
            filling.attend(layer, k[:past], k[:past], v[:past], window=1)
    k, v = k[past:].copy(), v[past:].copy()

    def run() -> np.ndarray:
        cache.truncate(past)
        with manager.step([(cache, shape.tokens)]) as step:
            for layer in range(shape.layers):
                out = step.attend(layer, q, k, v)
        return out

    run()
    return run, manager.nbytes


def onnxruntime_step(shape: StepShape, kv: str) -> Step:
    """One session of GroupQueryAttention nodes, each with its past and present bound to one buffer."""
    q, k, v = shape.tensors
    scale = np.float32([max(np.abs(k).max(), np.abs(v).max()) / 127])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(_gqa_model(shape, kv, scale), options)

    binding = session.io_binding()
    feeds = {"q": q, "k": k[shape.past :], "v": v[shape.past :]}
    feeds = {name: x.reshape(1, shape.tokens, -1) for name, x in feeds.items()}
    feeds |= {"last": np.int32([shape.keys - 1]), "total": np.array(shape.keys, np.int32)}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, x in (("k", k), ("v", v)):
        held = (np.rint(x / scale) if kv == "int8" else x).astype(kv).transpose(1, 0, 2)[None]
        for layer in range(shape.layers):
            values[f"past_{name}{layer}"] = buffer = onnxruntime.OrtValue.ortvalue_from_numpy(held.copy())
            binding.bind_ortvalue_output(f"present_{name}{layer}", buffer)
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    out = np.empty_like(q)
    values["out"] = onnxruntime.OrtValue.ortvalue_from_numpy(out.reshape(1, shape.tokens, -1))
    for layer in range(shape.layers):
        binding.bind_ortvalue_output(f"out{layer}", values["out"])

    def run(_alive: object = values) -> np.ndarray:
        session.run_with_iobinding(binding)
        return out

    return run


def torch_step(shape: StepShape) -> Step:
    """scaled_dot_product_attention over a float32 cache that is allocated beforehand."""
    import torch

    torch.set_num_threads(1)
    q, k, v = (torch.from_numpy(x).transpose(0, 1)[None].contiguous() for x in shape.tensors)
    caches = [(k.clone(), v.clone()) for _ in range(shape.layers)]
    # A decode is fastest with each group's heads as the rows of one head.
    rows = q.reshape(1, shape.kv_heads, -1, shape.dim) if shape.tokens == 1 else q
    new = (..., slice(shape.past, None), slice(None))

    @torch.inference_mode()
    def run() -> np.ndarray:
        for keys, values in caches:
            keys[new], values[new] = k[new], v[new]
            out = torch.nn.functional.scaled_dot_product_attention(
                rows, keys, values, is_causal=shape.tokens > 1, enable_gqa=True
            )
        return out.reshape(q.shape)[0].transpose(0, 1).numpy()

    return run


def _gqa_model(shape: StepShape, kv: str, scale: np.ndarray) -> bytes:
    int8 = kv == "int8"
    held = TensorProto.INT8 if int8 else TensorProto.FLOAT
    attributes = {"domain": "com.microsoft", "num_heads": shape.heads, "kv_num_heads": shape.kv_heads}
    if int8:
        attributes |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    inputs = dict.fromkeys("qkv", TensorProto.FLOAT) | dict.fromkeys(("last", "total"), TensorProto.INT32)
    outputs, nodes = {}, []
    for layer in range(shape.layers):
        past, present = ([f"{when}_{name}{layer}" for name in "kv"] for when in ("past", "present"))
        inputs |= dict.fromkeys(past, held)
        outputs |= {f"out{layer}": TensorProto.FLOAT} | dict.fromkeys(present, held)
        reads = ["q", "k", "v", *past, "last", "total", *([""] * 5 + ["scale"] * 2 if int8 else [])]
        nodes.append(helper.make_node("GroupQueryAttention", reads, [f"out{layer}", *present], **attributes))
    sides = (
        [helper.make_tensor_value_info(*each, None) for each in side.items()] for side in (inputs, outputs)
    )
    graph = helper.make_graph(nodes, "step", *sides, [numpy_helper.from_array(scale, "scale")] * int8)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
