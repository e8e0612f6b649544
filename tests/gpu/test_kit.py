"""The conformance kit on both APIs. Compiling is most of its time, so the quick runs keep to few kernels."""

import pytest

import edgeattn
import gpus
from chatmodels import write_chat_model

SLOW = pytest.mark.slow
FEW_KERNELS = (  # pages of 64, and two or three heads a kv head
    *("options-together/dense", "options-together/cached", "cache/prefill_after", "editing/keep_five"),
    *("masks/broadcast", "masks/fully", "masks/none", "masks/whole", "out-of-memory/ncnn"),
    *("isolation/between_batch", "isolation/a_hidden", "key-offsets/after", "key-offsets/first"),
)


def test_the_fused_kernels_conform(backend):
    gpus.assert_conforms(backend, *FEW_KERNELS, kv="int8")
    gpus.assert_conforms(backend, "pool/*-64-32-32", kv="int8", quick=False)


@pytest.mark.parametrize("kv", [pytest.param("float16", marks=SLOW), "float32"])
def test_float_caches_conform(kv):
    gpus.assert_conforms(gpus.need("vulkan"), "options-together/dense", "isolation/a_hidden", kv=kv)


def test_aged_pages_conform():
    gpus.assert_conforms(gpus.need("vulkan"), "ageing/in_a_pool-64", "ageing/prefill_then_decode-64")


def test_a_whole_decoder_conforms():
    gpus.assert_conforms(gpus.need("vulkan"), "programs/decoder", kv="int8")


def test_recurrent_layers_and_shared_keys_conform():
    gpus.assert_conforms(gpus.need("vulkan"), "programs/hybrid", "programs/shared_keys-24", kv="int8")


def test_the_staged_pipeline_conforms_when_chosen(monkeypatch):
    monkeypatch.setenv("EDGEATTN_GPU_KERNELS", "staged")
    with edgeattn.gpu.profile(gpus.need("opencl").name) as seconds:
        gpus.assert_conforms(gpus.need("opencl"), *FEW_KERNELS, kv="int8")
    assert set(seconds) - {"copy"} == {"rearrange", "rearrange_mask", "qk", "softmax", "qkv", "merge"}


@SLOW
@pytest.mark.parametrize("kernels", ["fused", "baseline", "staged"])
def test_the_whole_grid_conforms(backend, kernels, monkeypatch):
    monkeypatch.setenv("EDGEATTN_GPU_KERNELS", kernels)
    gpus.assert_conforms(backend, quick=False)


@pytest.mark.parametrize("api", [pytest.param("opencl", marks=SLOW), "vulkan"])
def test_greedy_text_is_the_cpu_s(api, tmp_path):
    folder = write_chat_model(tmp_path / "model")

    def answer(name):
        model = edgeattn.load(folder, backend=name, kv="float32", weights="float32")
        return "".join(model.generate("Why is the sky blue? " * 4, max_tokens=24, temperature=0))

    assert answer(gpus.need(api).name) == answer("cpu") != ""
