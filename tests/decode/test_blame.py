"""Logits that are not finite: the error names the backend if, and only if, the backend is at fault."""

import math
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import edgeattn
import gpus
from chatmodels import write_chat_model
from edgeattn.gpu.model.executable import GpuExecutable
from edgeattn.plugin.simple import HostPool
from edgeattn_cpu.pool import CpuPool
from planted import planted


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("nan"))


def answer(model):
    return "".join(model.generate("hello", max_tokens=6, temperature=0))


class NanInOneChannel(HostPool):
    def attend(self, *arguments):
        out = super().attend(*arguments)
        out[:, 1, 3] = np.nan
        return out


class NanInDecode(HostPool):
    def attend(self, plan, *arguments):
        return super().attend(plan, *arguments) * (np.nan if plan.queries == 1 else 1)


class NativeNan(CpuPool):
    def __init__(self, backend, layout, allocator):
        super().__init__(layout, allocator, 1)

    def bind(self, layer, spec):
        return super().bind(layer, replace(spec, output_scale=math.nan))


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("pool", [NanInOneChannel, NanInDecode, NativeNan])
def test_a_backend_whose_attention_is_nan_is_named(folder, pool, weights):
    with planted(pool), pytest.raises(edgeattn.Error, match="backend planted computed nan where backend cpu"):
        answer(edgeattn.load(folder, backend="planted", weights=weights))


@pytest.mark.parametrize("all_logits", [False, True])
def test_it_is_named_when_tokens_are_fed_and_they_are_not_kept(folder, all_logits):
    with planted(NanInDecode):
        conversation = edgeattn.load(folder, backend="planted").conversation()
        conversation.feed([10, 11, 12])
        with pytest.raises(edgeattn.Error, match="backend planted computed nan where backend cpu"):
            conversation.feed([13], all_logits=all_logits)
        assert conversation.tokens == [10, 11, 12]
        assert np.isfinite(conversation.feed([13, 14])).all()


def test_it_is_named_in_a_batch(folder):
    with planted(NanInOneChannel), pytest.raises(edgeattn.Error, match="backend planted computed nan"):
        edgeattn.load(folder, backend="planted").generate_batch(["one", "two"], max_tokens=3)


def test_a_backend_that_runs_the_whole_model_is_named_and_the_model_goes_on(folder, monkeypatch):
    model, run = edgeattn.load(folder, backend=gpus.need("vulkan").name), GpuExecutable.run
    expected = answer(model)
    monkeypatch.setattr(GpuExecutable, "run", lambda *a: {name: x * np.nan for name, x in run(*a).items()})
    with pytest.raises(edgeattn.Error, match="backend vulkan computed nan"):
        answer(model)
    monkeypatch.undo()
    assert answer(model) == expected


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_model_that_overflows_is_not_the_backends_fault(backend, tmp_path):
    tensors = load_file(write_chat_model(tmp_path) / "model.safetensors")
    for name in ("input_layernorm", "self_attn.v_proj"):
        tensors[f"model.layers.0.{name}.weight"] *= 1e30
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(edgeattn.Error, match=r"^the model's logits hold nan: check its weights"):
        answer(edgeattn.load(tmp_path, backend=backend, weights="float32"))
