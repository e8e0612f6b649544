"""Vectors are those of transformers' models under sentence-transformers' configs."""

import json
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

import edgeattn
import edgeattn_models
import phone
from chatmodels import need_transformers, tokenizer_definition, write_chat_model
from commands import edgeattn_here
from edgeattn.text.embedder import is_embedder
from embedders import (
    HIDDEN,
    PIECES,
    POSITIONS,
    sizes,
    write_embedder,
    write_json,
    write_modules,
    write_tokenizer,
)
from support import MINILM, ROOT, SMOLLM2, export, missing, need_backend

TEXTS = ["A cat, asleep.", "", "x" * 70 + " " + "yz" * 35, "Rates rose", "A dog, asleep."]


def ids_of(text):
    """For words of letters, each of which is a token."""
    words = "".join(each if each.isalnum() else f" {each} " for each in text).split()
    return [0, *(PIECES.index("##" * bool(at) + x) for word in words for at, x in enumerate(word)), 2]


def unit(vector):
    return vector / np.linalg.norm(vector)


def load(folder, **options):
    return edgeattn.load_embedder(folder, **{"weights": "float32", "backend": "cpu", "threads": 1} | options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(scope="module")
def graph(original, tmp_path_factory):
    return edgeattn_models.convert(original, tmp_path_factory.mktemp("graph"), weights="float32", embeds=True)


@pytest.fixture(scope="module")
def rows(graph):
    """A text's (tokens, hidden), from plain onnxruntime."""
    session = onnxruntime.InferenceSession(graph)

    def run(text):
        ids = ids_of(text) if isinstance(text, str) else text
        return session.run(None, {"input_ids": [ids], "position_ids": [[*range(len(ids))]]})[0][0]

    return run


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("bert", ""),
        ("bert", "ForMaskedLM"),
        ("xlm-roberta", "ForMaskedLM"),
        ("distilbert", ""),
        ("mpnet", ""),
    ],
)
def test_each_family_gives_the_vectors_of_transformers(family, head, tmp_path):
    transformers, torch = need_transformers(), pytest.importorskip("torch")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes(family))
    reference = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    with torch.no_grad():
        for each in reference.parameters():
            each.add_(0.15 * torch.randn_like(each))
        states = [reference.base_model(torch.tensor([ids_of(text)]))[0][0].numpy() for text in TEXTS]
    reference.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    write_modules(tmp_path, after=())
    with load(tmp_path) as embedder:
        assert embedder.report.whole_model
        assert embedder.context_length == POSITIONS - 2 * (family in ("xlm-roberta", "mpnet"))
        np.testing.assert_allclose(embedder.embed(TEXTS), [each.mean(0) for each in states], atol=2e-5)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
@pytest.mark.parametrize(
    "backend", ["reference", *(pytest.param(x, marks=pytest.mark.slow) for x in ("vulkan", "opencl"))]
)
def test_every_backend_gives_the_same_vectors(backend, family, tmp_path):
    folder = write_embedder(tmp_path, family)
    with load(folder) as cpu, load(folder, backend=need_backend(backend)) as other:
        assert other.report.on_device == other.report.whole_model == (backend != "reference")
        for texts in (TEXTS[:1], TEXTS, TEXTS * 3):
            np.testing.assert_allclose(other.embed(texts), cpu.embed(texts), atol=1e-4)


@pytest.mark.parametrize(("weights", "least"), [(None, 0.99999), ("int8", 0.999), ("int4", 0.95)])
def test_smaller_weights_stay_close(original, rows, weights, least):
    vectors = load(original, weights=weights).embed(TEXTS)
    assert min(vector @ unit(rows(text).mean(0)) for vector, text in zip(vectors, TEXTS, strict=True)) > least


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_export_with_no_modules_gives_its_normalised_mean(backend, tmp_path, caplog):
    folder = shutil.copytree(export("optimum-bert"), tmp_path / "export")
    write_tokenizer(folder)
    session, expected = onnxruntime.InferenceSession(folder / "model.onnx"), []
    texts = [text[:30] for text in TEXTS]
    for ids in (np.array([ids_of(text)]) for text in texts):
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        expected.append(unit(session.run(["last_hidden_state"], feeds)[0][0].mean(0)))
    np.testing.assert_allclose(load(folder, weights=None, backend=backend).embed(texts), expected, atol=1e-5)
    assert "no modules.json" in caplog.text
    assert (load(folder, weights="int8", backend=backend).embed(texts) * expected).sum(1).min() > 0.999
    with pytest.raises(edgeattn.Unsupported, match="load_embedder"):
        edgeattn.load(folder)


def test_a_vector_has_the_same_bits_in_any_company_and_from_any_thread(original):
    texts = [f"{'word ' * (number % 29)}{number}" for number in range(60)]
    with load(original, weights=None) as embedder, ThreadPoolExecutor(4) as pool:
        alone = np.concatenate([*pool.map(lambda text: embedder.embed([text]), texts)])
        np.testing.assert_array_equal(embedder.embed(iter(texts)), alone)
        assert (alone.dtype, embedder.embed([]).shape) == (np.float32, (0, HIDDEN))
        assert embedder.count_tokens(texts) == sum(len(ids_of(text)) for text in texts)
    with pytest.raises(edgeattn.BadInput, match="closed"):
        embedder.embed(texts)


def test_pooling_modes_are_joined_in_the_order_of_sentence_transformers(model, rows):
    x = rows("abc")
    modes = {
        "cls_token": x[0],
        "max_tokens": x.max(0),
        "mean_tokens": x.sum(0) / 5,
        "mean_sqrt_len_tokens": x.sum(0) / 5**0.5,
        "weightedmean_tokens": [1, 2, 3, 4, 5] @ x / 15,
        "lasttoken": x[4],
    }
    write_modules(model, {f"pooling_mode_{mode}": True for mode in reversed(modes)}, after=())
    np.testing.assert_allclose(load(model).embed(["abc"])[0], np.concatenate([*modes.values()]), atol=2e-5)
    write_modules(model, {"pooling_mode": ["lasttoken", "cls"]}, after=())
    np.testing.assert_allclose(load(model).embed(["abc"])[0], np.concatenate([x[4], x[0]]), atol=2e-5)


def add_dense(model, dtype=np.float32, **settings):
    rng = np.random.default_rng(1)
    shapes = {"linear.weight": (8, HIDDEN), "linear.bias": (8,), "residual.weight": (8, HIDDEN)}
    tensors = {name: rng.normal(0, 0.2, shape).astype(dtype) for name, shape in shapes.items()}
    write_modules(model, after=("Dense", "Normalize"))
    write_json(model / "2_Dense/config.json", {"in_features": HIDDEN, "out_features": 8} | settings)
    save_file(tensors, model / "2_Dense/model.safetensors")
    return [each.astype(np.float32) for each in tensors.values()]


def test_dense_layers_follow_the_pooling(model, rows):
    mean = rows("abc").mean(0)
    weight, bias, _ = add_dense(model)
    np.testing.assert_allclose(load(model).embed(["abc"])[0], unit(np.tanh(weight @ mean + bias)), atol=1e-5)
    plain = {"bias": False, "use_residual": True, "activation_function": "torch.nn.modules.linear.Identity"}
    weight, _, residual = add_dense(model, ml_dtypes.bfloat16, **plain)
    write_json(model / "config_sentence_transformers.json", {"truncate_dim": 5})
    np.testing.assert_allclose(load(model).embed(["abc"])[0], unit((weight + residual) @ mean)[:5], atol=1e-5)


def test_prompts_go_before_the_text_and_may_stay_out_of_the_pooling(model, rows):
    prompts = {"query": "q: ", "document": "d: "}
    write_json(
        model / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "document"}
    )
    embedder = load(model)
    for options, text in (({}, "d: ab"), ({"prompt_name": "query"}, "q: ab"), ({"prompt": ""}, "ab")):
        np.testing.assert_allclose(embedder.embed(["ab"], **options)[0], unit(rows(text).mean(0)), atol=1e-5)
    assert (embedder.prompts, embedder.count_tokens(["ab"])) == (prompts, 6)
    with pytest.raises(edgeattn.BadInput, match="query, document"):
        embedder.embed(["ab"], prompt_name="passage")
    write_modules(model, {"include_prompt": False})
    np.testing.assert_allclose(load(model).embed(["ab"])[0], unit(rows("d: ab")[3:].mean(0)), atol=1e-5)


def test_too_long_a_text_is_refused_unless_it_may_be_cut(model, rows):
    write_json(model / "sentence_bert_config.json", {"max_seq_length": 6, "do_lower_case": True})
    embedder = load(model)
    for call in (embedder.embed, embedder.count_tokens):
        with pytest.raises(edgeattn.ContextFull, match="text 2 has more than the 6 tokens"):
            call(["abcd", "abcde"])
    texts = ["ABcd", "abcde", " " * 10**5 + "abcd" + " e" * 10**6]
    np.testing.assert_allclose(
        embedder.embed(texts, truncate=True), [unit(rows("abcd").mean(0))] * 3, atol=1e-5
    )
    assert embedder.count_tokens(texts, truncate=True) == 18


def test_special_tokens_in_a_text_stay_text(model, rows):
    embedder = load(model)
    for text, ids in (("a[SEP]", ids_of("a[SEP]")), ("[UNK]", ids_of("[UNK]")), ("\u6771", [0, 3, 2])):
        np.testing.assert_allclose(embedder.embed([text])[0], unit(rows(ids).mean(0)), atol=1e-5)
    # A Unigram's vocabulary has them too, and its normalizer makes them of their look-alikes.
    write_json(model / "tokenizer.json", tokenizer_definition("unigram"))
    assert [load(model).count_tokens([text]) for text in ("</s>", "\uff1c/s\uff1e")] == [6, 6]


@pytest.mark.parametrize(
    ("texts", "words"), [("abc", r"\[text\]"), (None, "list"), (["a", 5], "text 2"), (["\ud800"], "Unicode")]
)
def test_what_is_no_list_of_texts_is_refused(original, texts, words):
    with pytest.raises(edgeattn.BadInput, match=words):
        load(original).embed(texts)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", {"model_type": "nomic_bert"}, "nomic_bert.*export"),
        ("config.json", {"num_attention_heads": 5}, "sizes"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"out_features": 9}, r"linear.weight.*\[9, 48\]"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "activation_function"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "LSTM"),
        ("modules.json", {"path": "../elsewhere"}, "not a file in its folder"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(model, name, change, words):
    add_dense(model)
    content = json.loads((model / name).read_text())
    (content[2] if isinstance(content, list) else content).update(change)
    write_json(model / name, content)
    with pytest.raises((edgeattn.BadInput, edgeattn.Unsupported), match=words):
        load(model)


def test_the_first_names_of_the_norms_work(model, original):
    tensors = load_file(model / "model.safetensors")
    old = {
        x.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensors[x] for x in tensors
    }
    save_file(old, model / "model.safetensors")
    np.testing.assert_array_equal(load(model).embed(TEXTS), load(original).embed(TEXTS))


def test_each_kind_of_model_is_told_from_the_other(model, folder, monkeypatch):
    monkeypatch.setattr(edgeattn_models, "convert", lambda *_, **__: pytest.fail("converted"))
    assert [*map(is_embedder, (model, folder))] == [True, False]
    with pytest.raises(edgeattn.Unsupported, match="not an embedding model"):
        load(folder)
    with pytest.raises(edgeattn.Unsupported, match="load_embedder"):
        edgeattn.load(model)
    (model / "modules.json").unlink()
    assert is_embedder(model)
    write_json(
        model / "config.json", {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    )
    assert not is_embedder(model)


def test_a_prepared_folder_has_the_modules_and_says_when_it_needs_onnxruntime(model, tmp_path):
    add_dense(model)
    prepared = tmp_path / "prepared"
    assert "onnxruntime" not in edgeattn_here("prepare", model, "-o", prepared).stderr
    expected = load(model, weights=None).embed(TEXTS)
    shutil.rmtree(model)
    np.testing.assert_array_equal(load(prepared, weights=None).embed(TEXTS), expected)
    assert is_embedder(prepared)
    with pytest.raises(edgeattn.Unsupported, match="load_embedder"):
        edgeattn.load(prepared)

    result = edgeattn_here("prepare", write_embedder(model, "mpnet"), "-o", tmp_path / "mpnet")
    assert "will need onnxruntime" in result.stderr
    code = "import sys, edgeattn; print(edgeattn.load_embedder(sys.argv[1]).embed(['a', 'bc']).shape)"
    assert on_phone(tmp_path, "-c", code, tmp_path / "mpnet", but=["onnxruntime"]) == f"(2, {HIDDEN})\n"


def on_phone(tmp_path, *arguments, but=()):
    variables = phone.environment(tmp_path / "lacking", but=but)
    result = subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, encoding="utf-8"
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def ask_folder(tmp_path, chat_model, embedding_model, question):
    for name, model in (("chat", chat_model), ("embedder", embedding_model)):
        assert edgeattn_here("prepare", model, "-o", tmp_path / name).returncode == 0
    (notes := tmp_path / "notes").mkdir()
    (notes / "bikes.txt").write_text("The bicycle needs new brake pads.\n\nIts lock's code is 4417.")
    (notes / "GARDEN.TXT").write_bytes(
        "Tomatoes want sun.\r\n\r\nThe shed key is under the blue pot.".encode("utf-16")
    )
    (notes / "trip.md").write_text("The train to Lyon leaves at nine.")
    arguments = (tmp_path / "chat", tmp_path / "embedder", notes, question)
    return on_phone(tmp_path, ROOT / "examples/ask_folder.py", *arguments)


def test_the_example_finds_its_passage_with_only_the_packages_of_a_phone(original, tmp_path):
    chat_model = write_chat_model(tmp_path / "tiny", vocab_size=320, eos_token_id=list(range(0, 256, 3)))
    assert "From: GARDEN.TXT" in ask_folder(
        tmp_path, chat_model, original, "The shed key is under the blue pot."
    )


def test_the_example_cuts_whole_passages_and_names_a_file_that_it_cannot_read(tmp_path):
    passages = runpy.run_path(str(ROOT / "examples/ask_folder.py"))["passages"]
    (tmp_path / "a.txt").write_text(f"{'a' * 600}\n \n{'b' * 601}")
    (tmp_path / "._a.txt").write_bytes(b"\0\5\26\7")  # as macOS leaves beside a file
    assert [text for _, text in passages(tmp_path)] == ["a" * 600, "b" * 600, "b" * 151]
    (tmp_path / "old.txt").write_bytes("Un café.".encode("cp1252"))
    with pytest.raises(edgeattn.BadInput, match=r"old\.txt is not UTF-8"):
        passages(tmp_path)


def real(name):
    try:
        return edgeattn_models.locate(name, progress=False, embeds=None).folder
    except edgeattn.Error as error:
        missing(str(error))


@pytest.mark.slow
def test_the_example_answers_with_real_models(tmp_path):
    answer = ask_folder(tmp_path, real(SMOLLM2), real(MINILM), "Where is the key of the shed?")
    assert "blue pot" in answer
    assert "From: GARDEN.TXT" in answer


@pytest.mark.slow
def test_minilm_and_its_export_give_the_vectors_of_transformers():
    transformers, folder = need_transformers(), real(MINILM)
    texts = [
        "A cat sleeps.",
        "",
        "O\u00f9 est la gare ? \u6771\u4eac",
        (ROOT / "README.md").read_text("utf-8")[:500],
    ]
    tokenizer, reference = (
        each.from_pretrained(folder) for each in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    states = [reference(**tokenizer(text, return_tensors="pt"))[0][0].detach().numpy() for text in texts]
    for name in (folder, real("Xenova/all-MiniLM-L6-v2")):
        vectors = edgeattn.load_embedder(name).embed(texts)
        assert (vectors * [unit(each.mean(0)) for each in states]).sum(1).min() >= 0.9999
