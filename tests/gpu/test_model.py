"""Whole models on the device: their logits, what a token costs, their memory, and what goes wrong."""

import gc
import logging
import tracemalloc
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import edgeattn
import edgeattn_models
import exports
import gpus
import graphs
from chatmodels import write_chat_model
from checkpoints import FAMILIES, write_checkpoint
from decoding import plain_logits
from edgeattn import graph, testing
from edgeattn.decode.decoder import Decoder
from edgeattn.gpu import attention
from edgeattn.gpu.gpu import Submit
from edgeattn.gpu.model import commands, executable
from edgeattn.plugin import choice
from edgeattn.program.fused import Fused
from edgeattn.program.tables import ON_DISK_FROM
from graphs import normal

SLOW = pytest.mark.slow
IDS = np.random.default_rng(0).integers(3, 250, 40)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    def make(family="llama", weights="float32", **settings):
        folder = tmp_path_factory.mktemp(family)
        for name in ("onnx", "fused"):
            (folder / name).mkdir()
        edgeattn_models.convert(
            write_checkpoint(folder, family, **settings), folder / "onnx", weights=weights
        )
        graph.fuse_decoder(folder / "onnx/model.onnx", folder / "fused")
        return folder / "fused"

    return make


@pytest.fixture(scope="module")
def llama(fused):
    return fused()


@contextmanager
def on_device(folder, backend, **options):
    with closing(
        Decoder(Fused.read(folder), backend=backend.name, **{"kv": "float32", **options})
    ) as decoder:
        assert decoder.report.on_device
        yield decoder


def right_logits(folder, ids):
    """Of onnxruntime alone, with matmuls that do not quantize their activations."""
    return plain_logits(exports.exactly(folder.parent / "onnx/model.onnx"), ids[None])[0]


def assert_right(decoder, folder, ids=IDS, cuts=(30, 31, 33), *, rounded=False):
    cache = decoder.manager.new()
    logits = [decoder.forward([(cache, some)], all_logits=True) for some in np.split(ids, cuts)]
    right = right_logits(folder, ids)
    np.testing.assert_allclose(np.concatenate(logits), right, atol=0.1 * right.std() if rounded else 1e-3)


@pytest.mark.parametrize(
    ("api", "family", "weights"),
    [
        pytest.param(*case, marks=() if case in quick else SLOW)
        for quick in [
            {("vulkan", "gemma3_text", "int4"), ("vulkan", "qwen2", "float16"), ("opencl", "llama", "int8")}
        ]
        for case in ((a, f, w) for a in gpus.APIS for f in FAMILIES for w in edgeattn_models.WEIGHTS)
    ],
)
def test_logits_are_onnxruntimes_in_every_family_and_type_of_weight(fused, api, family, weights):
    folder = fused(family, weights, hidden_size=72, intermediate_size=100, vocab_size=251, mlp_bias=True)
    with on_device(folder, gpus.need(api)) as decoder:
        features = gpus.need(api).gpu(0).description.features
        assert_right(decoder, folder, rounded=weights.startswith("int") and "fp16" in features)


@pytest.mark.parametrize("api", gpus.APIS)
def test_a_token_is_one_replayed_submit_that_reads_only_logits(fused, api):
    backend, counts = gpus.need(api), []
    for layers in (2, 4):
        folder = fused("gemma3_text", num_hidden_layers=layers, sliding_window=100)
        with on_device(folder, backend) as decoder:
            cache = decoder.manager.new()
            for ids in (IDS, [5]):
                decoder.forward([(cache, ids)])
            before = Counter(backend.counts)
            decoder.forward([(cache, [6])])
            counts.append(backend.counts - before)
    assert counts[1].pop("dispatches") - counts[0]["dispatches"] == 2 * 10
    assert counts[1].pop("bytes sent") < 1024
    assert counts[1] == {"submits": 1, "reads": 1, "bytes read": 4 * 256}


def test_sequences_in_a_batch_and_in_slices_get_their_own_logits(llama):
    with on_device(llama, gpus.need("vulkan"), prefill_size=16) as decoder:
        parts = [IDS[:3], IDS, IDS[5:6], IDS[10:30]]
        logits = decoder.forward([(decoder.manager.new(), each) for each in parts])
    np.testing.assert_allclose(logits, [right_logits(llama, each)[-1] for each in parts], atol=1e-3)


@pytest.mark.parametrize("driver", ["cramped_vulkan", pytest.param("cramped_opencl", marks=SLOW)])
def test_weights_and_activations_that_pass_a_buffer_are_split(fused, driver, monkeypatch):
    """Buffers hold 512 KiB, through staging. The table takes three, a gate two, and rows go 16 to a band."""
    backend = gpus.register(monkeypatch, driver)
    folder = fused("qwen2", vocab_size=5000, intermediate_size=1500, mlp_bias=True)
    ids = np.random.default_rng(0).integers(0, 5000, 70)
    with on_device(folder, backend) as decoder:
        assert_right(decoder, folder, ids, (50, 51))
        logits = decoder.forward([(decoder.manager.new(), each) for each in (ids, ids[:9], ids[:68])])
    np.testing.assert_allclose(logits, right_logits(folder, ids)[[69, 8, 67]], atol=1e-3)


def test_long_work_is_cut_into_submits(llama, monkeypatch):
    for module in (attention, commands, executable):
        monkeypatch.setattr(module, "SUBMIT_WORK", 2**17)
    backend = gpus.need("vulkan")
    with on_device(llama, backend) as decoder:
        before = backend.counts["submits"]
        assert_right(decoder, llama, cuts=())
    weights = 2 * 64 * (128 + 64 + 3 * 128) + 64 * 256
    assert backend.counts["submits"] - before >= len(IDS) * weights // 2**18


def test_weights_are_held_once_and_activations_do_not_grow_with_the_layers(fused):
    activations = []
    for layers in (2, 6):
        folder, allocator = (
            fused("qwen2", num_hidden_layers=layers, vocab_size=2048),
            testing.GuardedAllocator(),
        )
        weights = 4 * (layers * 64 * (128 + 64 + 3 * 128) + 64 * 2048)  # the table is also the head
        with on_device(folder, gpus.need("vulkan"), allocator=allocator) as decoder:
            held = allocator.held
            assert weights < held < 1.02 * weights
            decoder.forward([(decoder.manager.new(), IDS)])
            activations.append(allocator.held - held - decoder.manager.nbytes)
        allocator.verify()
    assert activations[0] == activations[1]


def test_a_large_table_is_on_neither_the_device_nor_the_host(fused):
    rows = ON_DISK_FROM // (4 * 4 * 32)  # of 32 floats for each of four layers
    folder, allocator = fused("gemma4_text", vocab_size_per_layer_input=rows), testing.GuardedAllocator()
    backend = gpus.need("vulkan")
    tracemalloc.start()
    with on_device(folder, backend, allocator=allocator) as decoder:
        logits = decoder.forward([(decoder.manager.new(), IDS)], all_logits=True)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert max(peak, allocator.peak) < ON_DISK_FROM / 2
    np.testing.assert_allclose(logits, right_logits(folder, IDS), atol=1e-3)


def test_every_failed_allocation_is_survived(llama):
    faults = list(testing.stress(gpus.need("vulkan").name, kv="float32", model=llama))
    assert {"open", "prefill", "decode into a new page", "copy on write"} <= {
        each.operation for each in faults
    }
    assert [each for each in faults if each.problem or each.leaked] == []


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


def load(chat, backend, **options):
    return edgeattn.load(chat, backend=backend, kv="float32", weights="float32", **options)


def test_the_budget_covers_activations_by_shorter_slices(chat):
    ids, allocator = np.tile(IDS, 6), testing.GuardedAllocator()
    with (
        load(chat, gpus.need("vulkan").name, budget="500k", allocator=allocator) as model,
        load(chat, "cpu") as cpu,
    ):
        weights = allocator.held
        np.testing.assert_allclose(model.conversation().feed(ids), cpu.conversation().feed(ids), atol=1e-3)
        assert model.report.on_device and allocator.peak - weights <= 500 * 1024
    with load(chat, "vulkan", allocator=allocator) as model:
        model.conversation().feed(ids)
        assert allocator.peak - weights > 500 * 1024


def test_a_chat_goes_on_when_the_device_is_lost_in_its_third_turn(chat, monkeypatch, caplog):
    def lose(*_):
        raise edgeattn.DeviceLost("the device was reset")

    with load(chat, "cpu") as cpu:
        talk = cpu.conversation()
        right = ["".join(talk.send(text, max_tokens=6, temperature=0)) for text in "abc"]
    backend, allocator = gpus.register(monkeypatch, "real_gpu", priority=99), testing.GuardedAllocator()
    monkeypatch.setattr(backend, "_hardware", "a GPU")
    monkeypatch.setattr(choice, "_measure", lambda chosen, race: 1.0 if chosen.backend is backend else 2.0)
    with load(chat, "auto", allocator=allocator) as model:
        talk = model.conversation()
        answers = ["".join(talk.send(text, max_tokens=6, temperature=0)) for text in "ab"]
        assert model.report.on_device
        third = talk.send("c", max_tokens=6, temperature=0)
        start = next(third)
        monkeypatch.setattr(Submit, "run", lose)
        assert [*answers, start + "".join(third)] == right
        assert model.report.backend == "cpu" and "the device was reset" in caplog.text
    allocator.verify()


@pytest.mark.parametrize("session", [False, True])
def test_weights_that_do_not_fit_move_auto_and_stop_a_named_backend(chat, session, monkeypatch, caplog):
    def opened(name):
        if session:
            return edgeattn.InferenceSession(exports.path("genai-llama-fp32"), backend=name)
        return load(chat, name)

    backend = gpus.register(monkeypatch, "real_gpu", priority=99)
    monkeypatch.setattr(backend, "_hardware", "a GPU")
    monkeypatch.setattr(choice, "_measure", lambda chosen, race: 1.0 if chosen.backend is backend else 2.0)
    gpu = backend.gpu(0)
    opened(backend.name)
    monkeypatch.setattr(gpu, "description", replace(gpu.description, memory_bytes=100 * 1024))
    with pytest.raises(edgeattn.OutOfMemory, match=r"weights need 4\d\d.* KiB on .* has 100"):
        opened(backend.name)
    with caplog.at_level(logging.WARNING):
        assert opened("auto").report.backend == "cpu"
    assert "to cpu, because the model's weights need" in caplog.text


def test_wrong_matmuls_fail_the_self_test_and_leave_the_device_its_attention(llama, monkeypatch, caplog):
    backend = gpus.register(monkeypatch, "wrong_matmuls")
    with closing(Decoder(Fused.read(llama), backend=backend.name, kv="float32")) as decoder:
        assert not decoder.report.on_device
        assert "failed the self-test of 32-bit matmuls: gate of 1 rows" in decoder.report.obstacle
        assert decoder.report.obstacle in caplog.text
        assert_right(decoder, llama)


def test_the_device_can_be_given_the_attention_alone(llama, monkeypatch):
    monkeypatch.setenv("EDGEATTN_GPU_OFFLOAD", "Attention")
    with closing(Decoder(Fused.read(llama), backend=gpus.need("vulkan").name, kv="float32")) as decoder:
        assert not decoder.report.on_device
        assert_right(decoder, llama)


@pytest.mark.parametrize("token", [256, 2**32 + 5, -257])
def test_a_token_outside_the_vocabulary_is_an_error_and_nothing_is_lost(token):
    name = "genai-llama-fp32"
    session = edgeattn.InferenceSession(exports.path(name), backend=gpus.need("vulkan").name)
    ours, theirs = exports.Loop(session, name), exports.Loop(exports.plain(name), name)
    for loop in (ours, theirs):
        loop.step(IDS[None])
    feeds = {**ours.past, "input_ids": np.array([[token]]), "attention_mask": np.ones((1, 41), np.int64)}
    with pytest.raises(edgeattn.Error, match=f"{token} is outside .* 256"):
        session.run(None, feeds)
    exports.assert_close(name, ours.step(IDS[None, :1]), theirs.step(IDS[None, :1]))


def encoder(words=256):
    """A BERT as onnxruntime's optimiser leaves it, with pooling, and an input that is also an output."""
    text = """g (int32[B, T] input_ids, int32[B, T] mask)
        => (float[B, T, 32] x, float[B, 32] y, int32[B, T] mask) {
        e, lengths = com.microsoft.EmbedLayerNormalization(input_ids, "", words, places, "", g, b, mask)
        a = com.microsoft.Attention<num_heads=2>(e, w, qkv, lengths)
        x = MatMul(a, u)
        c = Cast<to=1>(mask) m = Unsqueeze(c, last) p = Mul(x, m) s = ReduceSum<keepdims=0>(p, first)
        y = LpNormalization(s)
    }"""
    tables = {
        "words": normal(words, 32),
        "places": normal(16, 32),
        "w": normal(32, 96) / 6,
        "u": normal(32, 32),
    }
    return graphs.model(
        text, **tables, g=normal(32), b=normal(32, seed=1), qkv=normal(96), last=[-1], first=[1]
    )


def padded(batch, tokens):
    mask = np.arange(tokens) < tokens - np.arange(batch)[:, None]
    return {"input_ids": np.resize(IDS, (batch, tokens)).astype(np.int32), "mask": mask.astype(np.int32)}


def test_an_optimised_encoder_with_pooling_runs_on_the_device():
    ours, theirs = graphs.fused(encoder(), backend=gpus.need("vulkan").name), graphs.plain(encoder())
    assert ours.report.on_device
    for sizes in [(3, 8), (2, 12), (1, 1), (3, 8)]:
        for result, right in zip(
            ours.run(None, padded(*sizes)), theirs.run(None, padded(*sizes)), strict=True
        ):
            np.testing.assert_allclose(result, right, atol=1e-4, strict=True)


def test_a_session_on_the_device_follows_onnxruntimes_options():
    options, stop = onnxruntime.SessionOptions(), onnxruntime.RunOptions()
    options.logid, stop.terminate = "mine", True
    session = graphs.fused(encoder(), backend=gpus.need("vulkan").name, sess_options=options)
    assert session.report.on_device and session.get_session_options().logid == "mine"
    with pytest.raises(edgeattn.Error, match="terminate"):
        session.run(None, padded(1, 4), stop)


def test_the_host_keeps_no_weights_of_a_model_that_came_as_bytes():
    backend, graph = gpus.need("vulkan").name, encoder(words=2**15)
    graphs.fused(encoder(), backend=backend)
    tracemalloc.start()
    try:
        session = graphs.fused(graph, backend=backend)
        gc.collect()
        assert session.report.on_device and tracemalloc.get_traced_memory()[0] < graph.ByteSize() / 4
    finally:
        tracemalloc.stop()
