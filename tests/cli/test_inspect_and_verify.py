import json
import math

import pytest

import edgeattn
from commands import assert_mistake, edgeattn_here
from edgeattn.plugin import SimpleBackend
from edgeattn.plugin.reference import ReferenceBackend
from support import export


def test_inspect_lists_each_layer_and_the_cache():
    lines = edgeattn_here("inspect", export("optimum-gemma2-eager")).stdout.splitlines()
    assert "4/2 heads of 32, scale 0.2041, causal, window 16, softcap 3, RoPE on 32" in lines[0]
    assert "window" not in lines[1]
    assert lines[2] == "2 of 2 attentions fused"
    assert lines[3].endswith("512 bytes in float16, 1.0 KiB in float32")  # 2 layers, 2 heads, 2 x 32 channels
    assert lines[4:] == ["the CPU or a GPU runs the whole model"]


def test_inspect_says_why_an_attention_is_left():
    found = json.loads(edgeattn_here("inspect", export("optimum-llama-int8-allmatmul"), "--json").stdout)
    assert found["fused"] == []
    assert "quantized" in found["left"][0]["reason"]


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("optimum-gemma2", "no softcap"),
        ("genai-mistral-fp32", "no window"),
        ("optimum-phi3-longrope", "long factors past 32"),
        ("genai011-mistral-fp32", None),
        ("genai-phi3-longrope-fp32", None),
        ("optimum-qwen2", None),
        ("dynamo-mha-opset18", None),
    ],
)
def test_inspect_warns_where_the_graph_contradicts_the_config(name, warning):
    warnings = json.loads(edgeattn_here("inspect", export(name), "--json").stdout)["warnings"]
    assert [warning in each for each in warnings] == [True] * (warning is not None)


@pytest.mark.parametrize("name", ["genai-gemma2-fp32", "genai011-llama-fp32-cuda", "optimum-whisper-merged"])
def test_verify_passes_a_decoder_over_three_stages(name):
    result = edgeattn_here("verify", export(name), "--json", "--threads", 1, "--kv", "float32")
    stages = json.loads(result.stdout)["stages"]
    assert result.returncode == 0
    assert [each["name"] for each in stages] == ["prefill", "decode", "second turn"]
    assert all(0 < each["error"] < 1e-4 and each["kl"] < 1e-8 and each["top_token"] == 1 for each in stages)


@pytest.mark.parametrize("name", ["optimum-vit", "optimum-bert"])
def test_verify_passes_an_encoder(name):
    result = edgeattn_here("verify", export(name) / "model.onnx")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "passed (error up to 0.0001)")


def test_verify_judges_an_int8_cache_by_kl_unless_told_otherwise():
    arguments = ("verify", export("optimum-llama"), "--kv", "INT8")
    assert "passed (KL up to" in edgeattn_here(*arguments).stdout
    assert edgeattn_here(*arguments, "--max-error", "1e-4").returncode == 1


def test_verify_fails_a_backend_that_is_wrong_only_in_decode():
    class WrongInDecode(SimpleBackend):
        name = "wrong-in-decode"

        def attention(self, q, k, v, spec):
            return ReferenceBackend().attention(q, k, v, spec) * (1.01 if q.shape[2] == 1 else 1)

    edgeattn.register(WrongInDecode())
    result = edgeattn_here("verify", export("optimum-llama"), "--backend", "wrong-in-decode")
    assert result.returncode == 1
    assert ["too far" in line for line in result.stdout.splitlines()[1:3]] == [False, True]


@pytest.mark.parametrize("factor", [2.0, math.nan])
def test_verify_fails_a_wrong_encoder_under_a_limit_on_kl_alone_and_says_so_in_valid_json(factor):
    class Wrong(SimpleBackend):
        name = f"times-{factor}".removesuffix(".0")

        def attention(self, q, k, v, spec):
            return ReferenceBackend().attention(q, k, v, spec) * factor

    edgeattn.register(Wrong())
    result = edgeattn_here("verify", export("optimum-bert"), "--backend", Wrong.name, "--max-kl", 1, "--json")
    (stage,) = json.loads(result.stdout, parse_constant=pytest.fail)["stages"]
    assert (result.returncode, stage["error"] is None) == (1, math.isnan(factor))


def test_mistakes_are_one_line(tmp_path):
    (tmp_path / "model.onnx").write_text("not a model")
    assert_mistake(edgeattn_here("inspect", tmp_path / "model.onnx"), "not an ONNX model")
    assert_mistake(edgeattn_here("verify", export("dynamo-mha-opset23")), "nothing to compare with")
    assert_mistake(edgeattn_here("verify", export("optimum-gpt2"), "--tokens", 600), "context is full at 512")
