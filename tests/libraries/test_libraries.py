"""optimum and fastembed on our session, beside themselves on onnxruntime's."""

import json

import numpy as np
import pytest
import torch
import transformers
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction, ORTModelForSpeechSeq2Seq

import edgeattn
from chatmodels import tokenizer_definition
from checkpoints import write_checkpoint
from replaced import copied_rows, replaced_onnxruntime

IDS = torch.from_numpy(np.random.default_rng(0).integers(3, 250, (2, 30)))
MASK = (torch.arange(30) >= torch.tensor([[0], [7]])).long()
SCORES = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 40, "max_new_tokens": 40}
bound_or_not = pytest.mark.parametrize("binding", [False, True], ids=["run", "I/O binding"])


def exported(kind, model, folder, **options):
    model.save_pretrained(folder / "checkpoint")
    kind.from_pretrained(folder / "checkpoint", export=True, **options).save_pretrained(folder / "onnx")
    return folder / "onnx"


def both(load):
    """On our session, and on onnxruntime's."""
    with replaced_onnxruntime(backend="cpu", threads=1, strict=True):
        ours = load()
    return ours, load()


def assert_same_answer(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("llama"), pad_token_id=0)
    return exported(ORTModelForCausalLM, transformers.AutoModelForCausalLM.from_pretrained(folder), folder)


@pytest.fixture(scope="module", params=[False, True], ids=["two decoders", "merged"])
def whisper(request, tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
        vocab_size=256,
        d_model=32,
        init_std=0.3,
        begin_suppress_tokens=None,
    )
    model, folder = transformers.WhisperForConditionalGeneration(config), tmp_path_factory.mktemp("whisper")
    return exported(ORTModelForSpeechSeq2Seq, model, folder, use_merged=request.param)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.BertConfig(300, 32, 2, 2, 64, initializer_range=0.3)
    return exported(
        ORTModelForFeatureExtraction, transformers.BertModel(config), tmp_path_factory.mktemp("bert")
    )


@bound_or_not
@pytest.mark.parametrize("beams", [1, 3])
def test_a_causal_model_generates_the_same_and_never_copies_its_past_in(llama, beams, binding):
    models = both(lambda: ORTModelForCausalLM.from_pretrained(llama, use_io_binding=binding))
    assert models[0].session.report.fused == 2 and not isinstance(
        models[1].session, edgeattn.InferenceSession
    )
    with copied_rows() as copies:
        assert_same_answer(*(x.generate(IDS, attention_mask=MASK, num_beams=beams, **SCORES) for x in models))
    assert not copies


def test_a_past_that_torch_has_changed_in_place_counts_as_changed(llama):
    logits = []
    for model in both(lambda: ORTModelForCausalLM.from_pretrained(llama)):
        past = model(IDS[:, :-1], attention_mask=MASK[:, :-1]).past_key_values
        past[1][1][0, :, 20] *= -8
        logits.append(model(IDS[:, -1:], attention_mask=MASK, past_key_values=past).logits)
    torch.testing.assert_close(*logits, atol=2e-4, rtol=0)


def test_a_model_is_exported_and_saved_on_our_session(llama, tmp_path):
    with replaced_onnxruntime(backend="cpu"):
        ORTModelForCausalLM.from_pretrained(llama.parent / "checkpoint", export=True).save_pretrained(
            tmp_path
        )
    assert (tmp_path / "model.onnx").read_bytes() == (llama / "model.onnx").read_bytes()


@bound_or_not
@pytest.mark.parametrize("beams", [1, 2])
def test_whisper_transcribes_the_same(whisper, beams, binding):
    models = both(lambda: ORTModelForSpeechSeq2Seq.from_pretrained(whisper, use_io_binding=binding))
    assert all(part.session.report.fused for part in models[0].parts)
    features = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 80, 3000), np.float32))
    with copied_rows() as copies:
        assert_same_answer(*(x.generate(features, num_beams=beams, **SCORES) for x in models))
    assert len(copies) <= 4 * beams  # once, as the second decoder takes over


@bound_or_not
def test_features_are_the_same(bert, binding):
    models = both(lambda: ORTModelForFeatureExtraction.from_pretrained(bert, use_io_binding=binding))
    assert models[0].session.report.fused == 2
    states = (each(input_ids=IDS, attention_mask=MASK).last_hidden_state[MASK == 1] for each in models)
    torch.testing.assert_close(*states, atol=1e-4, rtol=0)


def test_fastembed_gives_the_same_vectors(bert, tmp_path):
    for name, content in {
        "tokenizer": tokenizer_definition("byte level"),
        "tokenizer_config": {"model_max_length": 512, "pad_token": "<unk>"},
        "special_tokens_map": {},
    }.items():
        (bert / f"{name}.json").write_text(json.dumps(content))
    TextEmbedding.add_custom_model(
        "tiny", PoolingType.MEAN, True, ModelSource(hf="acme/tiny"), 32, "model.onnx"
    )
    models = both(lambda: TextEmbedding("tiny", str(tmp_path), specific_model_path=str(bert)))
    assert models[0].model.model.report.fused == 2
    texts = ["The tide is out.", "A longer text, which the others are padded to match. " * 9, "é"]
    np.testing.assert_allclose(*([*each.embed(texts)] for each in models), atol=1e-5)
