"""The kernels under Oclgrind and validation layers, on other drivers, and through the shader compiler."""

import importlib.util
import os
import re
import shutil

import numpy as np
import pytest

import edgeattn_models
import gpus
import support
from checkpoints import write_checkpoint
from edgeattn import graph

SLOW = pytest.mark.slow
OP_TYPE_FLOAT, OP_CONSTANT = 22, 43
QUICK = [("everything", "int8", "fused"), ("everything", "float16", "staged"), ("every_op", 4, "decode")]
WORKLOADS = [
    *(("everything", kv, way) for kv in ("int8", "float16", "float32") for way in ("fused", "staged")),
    *(("aged_pages", way) for way in ("fused", "staged")),
    *(("every_op", bits, role) for bits in (4, 8, 16, 32) for role in ("decode", "prefill")),
    *(("recurrent", key_dim) for key_dim in (21, 128)),
]
PHONES = [("as_on", "qualcomm", "mixed_dot"), ("as_on", "arm", "integer_dot")]
ON_PHONES = [
    (*phone, *workload)
    for phone in PHONES
    for workload in (QUICK[0], ("aged_pages", "fused"), ("every_op", 4, "decode"), ("every_op", 8, "prefill"))
]


def oclgrind(*flags):
    if not shutil.which("oclgrind"):
        support.missing("oclgrind is not installed")
    return ["oclgrind", "--max-wgsize", "256", "--local-mem-size", "16384", *flags]


def variable(name):
    return os.environ.get(name) or support.missing(f"{name} is not set: source .ci/gpu-tools")


def bytes_read(*workload):
    """By each dispatch, from global memory, over the bytes that it prints. The kernels have no vload."""
    output = gpus.workload("opencl", *workload, under=oclgrind("--inst-counts"))
    cache = int(re.search(r"bytes: (\d+)", output)[1])
    assert not re.search(r"vload\w*PU3AS1", output)
    return [int(count) / cache for count in re.findall(r"load global \((\d+) bytes\)", output)]


@pytest.mark.parametrize(
    "workload", [pytest.param(x, marks=() if x in QUICK else SLOW) for x in WORKLOADS + ON_PHONES], ids=str
)
def test_oclgrind_finds_no_race_and_no_stray_access(workload, tmp_path):
    log = tmp_path / "log"
    gpus.workload("opencl", *workload, under=oclgrind("--data-races", "--check-api", "--log", log))
    assert log.read_text() == ""


@pytest.mark.parametrize(
    ("phone", "kv", "heads", "dim", "keys"),
    [
        ((), "int8", 3, 64, 1024),
        *(pytest.param((), kv, 3, 64, 1024, marks=SLOW) for kv in ("float16", "float32")),
        *(pytest.param((), "int8", *sizes, marks=SLOW) for sizes in ((3, 64, 4096), (8, 64, 1024))),
        *(
            pytest.param(phone, "int8", *sizes, 1024, marks=SLOW)
            for phone in PHONES
            for sizes in ((3, 64), (4, 64), (4, 128))
        ),
    ],
    ids=str,
)
def test_decode_reads_the_cache_once_in_three_dispatches(phone, kv, heads, dim, keys):
    shares = bytes_read(*phone, "one_step", kv, heads, 1, dim, 1, keys)
    print(f"{sum(shares):.3f} times the cache")
    assert len(shares) == 3 and 1 <= sum(shares) <= 1.3


@SLOW
def test_decode_reads_aged_pages_as_they_are_in_one_more_dispatch():
    shares = bytes_read("one_step", "int4", 3, 1, 64, 1, 4096)
    print(f"{sum(shares):.3f} times the cache")
    assert len(shares) == 4 and 1 <= sum(shares) <= 1.4


@SLOW
@pytest.mark.parametrize("weights", ["int4", "int8", "float16"])
def test_a_token_reads_its_weights_and_its_cache_once(weights, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1, "vocab_size": 512}
    checkpoint = write_checkpoint(tmp_path / "checkpoint", "qwen2", **sizes)
    edgeattn_models.convert(checkpoint, tmp_path, weights=weights)
    graph.fuse_decoder(tmp_path / "model.onnx", checkpoint)
    share = sum(bytes_read("one_token", checkpoint, 512))
    print(f"{share:.3f} times the weights and the cache")
    assert 1 <= share <= 1.3


def test_prefill_reads_each_key_once_for_a_band_of_4_rows():
    """Twice the keys add one more reading of the first lot for each band, and no more."""
    short, long = (bytes_read("one_step", "float32", 4, 1, 16, 16, keys)[1] for keys in (64, 128))
    assert 2 * long - short == pytest.approx(4 * 16 / 4, rel=0.01)


@pytest.mark.parametrize(
    ("checks", "workload"),
    [
        pytest.param(checks, each, marks=() if each in quick else SLOW)
        # With the GPU-assisted checks in it, the fused kernel takes half a minute to compile.
        for checks, quick in (("SYNCHRONIZATION_VALIDATION", QUICK[::2]), ("GPU_ASSISTED", QUICK[1:2]))
        for each in WORKLOADS
    ],
    ids=str,
)
def test_vulkan_s_validation_reports_nothing(checks, workload):
    gpus.need("vulkan")
    prefix = variable("EDGEATTN_TEST_VALIDATION")
    variables = {
        "SYNCHRONIZATION_VALIDATION": {
            "VK_LAYER_PATH": f"{prefix}/share/vulkan/explicit_layer.d",
            "LD_LIBRARY_PATH": f"{prefix}/lib",
            "VK_LAYER_VALIDATE_SYNC": "1",
        },
        # The newer layer's instrumented shaders crash lavapipe, so this is Debian's. It does not know
        # cooperative matrices, which lavapipe lacks at this width.
        "GPU_ASSISTED": {
            "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_GPU_ASSISTED_EXT",
            "LP_NATIVE_VECTOR_WIDTH": "128",
        },
    }[checks] | {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation"}
    # The workload ends with one mistake on purpose, which shows that the layer was listening.
    reports = re.findall(
        r"Validation \w+: \[ (\S+)", gpus.workload("vulkan", "validated", *workload, **variables)
    )
    assert reports == ["VUID-VkBufferCreateInfo-size-00912"]


@pytest.mark.parametrize(
    ("bits", "kvs"),
    [
        (128, ["float16"]),
        *(pytest.param(bits, ["int8", "float16", "float32"], marks=SLOW) for bits in (128, 512)),
    ],
)
def test_vulkan_s_features_work_with_subgroups_of_any_size(bits, kvs):
    gpus.need("vulkan")
    output = gpus.workload("vulkan", "features", *kvs, LP_NATIVE_VECTOR_WIDTH=str(bits))
    assert gpus.features_in(output) >= {"fp16", "integer_dot", "mixed_dot"}


def test_the_kernels_work_on_pocl_7():
    output = gpus.workload("opencl", "features", "int8", OCL_ICD_VENDORS=variable("EDGEATTN_TEST_POCL7"))
    assert gpus.features_in(output) == set()


@pytest.mark.skipif(
    "EDGEATTN_TEST_INTEL" not in os.environ, reason="Intel's runtime is opt-in: see docs/testing.md"
)
@SLOW
def test_opencl_s_features_work_on_intel_s_runtime():
    vendors = os.environ["EDGEATTN_TEST_INTEL"]
    output = gpus.workload("opencl", "features", "int8", "float16", "float32", OCL_ICD_VENDORS=vendors)
    assert gpus.features_in(output) == {"fp16", "integer_dot", "mixed_dot"}


def test_the_committed_spir_v_is_what_the_kernels_compile_to():
    folder = support.ROOT / "plugins/edgeattn_vulkan/shaders"
    spec = importlib.util.spec_from_file_location("build", folder / "build.py")
    spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
    compiled = build.compile_all(variable("GLSLC"))
    committed = {path.name: path.read_bytes() for path in folder.glob("*.spv")}
    assert [name for name in compiled | committed if compiled.get(name) != committed.get(name)] == []


def test_no_shader_has_an_infinite_constant():
    """Vulkan lets a compiler assume that there are none."""
    for path in (support.ROOT / "plugins/edgeattn_vulkan/shaders").glob("*.spv"):
        words, at, floats = np.fromfile(path, "<u4").tolist(), 5, set()
        while at < len(words):
            count, opcode = divmod(words[at], 2**16)
            if opcode == OP_TYPE_FLOAT:
                floats.add(words[at + 1])
            elif opcode == OP_CONSTANT and words[at + 1] in floats:
                assert words[at + 3] & 0x7F800000 != 0x7F800000, path.name
            at += count


def test_no_kernel_uses_a_name_that_opencl_c_reserves():
    """The software drivers' compiler takes them, and others do not."""
    reserved = re.compile(r"\b(quad|ulonglong|bool)(2|3|4|8|16)\b|\b(quad|ulonglong|complex|imaginary)\b")
    for path in (support.ROOT / "kernels_cl").glob("*.[ch]*"):
        assert not reserved.search(re.sub("//.*", "", path.read_text())), path.name
