"""A decoder's layers as one node, against the same links as onnxruntime runs them one by one."""

import threading

import numpy as np
import onnx
import pytest

import edgeattn
import exports
from checkpoints import write_checkpoint
from edgeattn.errors import BadInput
from edgeattn.graph import fuse_decoder
from edgeattn.graph.fused import Fused
from edgeattn.plugin import SimpleBackend
from edgeattn.runtime.bridge import has_x86_kernels
from edgeattn.runtime.decoder import Decoder
from edgeattn_models import convert

IDS = np.random.default_rng(0).integers(3, 250, 110)
chained = pytest.mark.skipif(not has_x86_kernels(), reason="onnxruntime runs the function of a Chain here")
LINK = 10  # numbers: the op, its index, and eight inputs


@pytest.fixture
def folder(tmp_path):
    fuse_decoder(exports.path("genai-llama-tied-int4"), tmp_path)
    return tmp_path


def read(folder):
    model = onnx.load(folder / "fused.onnx", load_external_data=False)
    (node,) = (each for each in model.graph.node if each.op_type == "Chain")
    return model, {each.name: each for each in node.attribute}


def session(folder, **options):
    """The logits of a prompt, of single tokens past the end of a page, and of a batch."""
    decoder = Decoder(Fused.read(folder), **{"backend": "cpu", "prefill_size": 40, **options})
    cache, other = decoder.manager.new(), decoder.manager.new()
    logits = [decoder.forward([(cache, IDS[:60])], all_logits=True)]
    logits += [decoder.decode(cache, token)[None] for token in IDS[60:100].tolist()]
    logits.append(decoder.forward([(cache, IDS[100:101]), (other, IDS[101:])]))
    decoder.close()
    return np.concatenate(logits)


def test_all_layers_are_one_node_and_each_is_five_links(folder):
    model, _ = read(folder)
    assert [each.op_type for each in model.graph.node if each.domain.startswith("edgeattn")] == ["Chain"]
    (function,) = (each for each in model.functions if each.name == "Chain")
    before, after = ["NormedLinear", "FusedAttention"], ["LinearAdd", "NormedGatedLinear", "LinearAdd"]
    expected = [*before, *after, *before, "Gather", "Gather", *after, "NormedLinear"]
    assert [each.op_type for each in function.node] == expected


@chained
@pytest.mark.parametrize("threads", [1, 2, 3, 9])
@pytest.mark.native
def test_a_chain_gives_the_bits_of_its_links(folder, threads):
    apart = session(folder, threads=threads, trace=folder / "trace")
    assert "FusedAttention" in next(folder.glob("trace*")).read_text()
    np.testing.assert_array_equal(session(folder, threads=threads), apart)


@chained
@pytest.mark.parametrize(
    ("family", "settings", "is_chained"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, True),
        ("mistral", {}, True),
        ("qwen3", {}, True),  # from its last attention on
        ("gemma2", {}, False),
    ],
)
def test_biases_windows_and_layers_with_other_ops_give_the_same_bits(tmp_path, family, settings, is_chained):
    (converted := tmp_path / "converted").mkdir()
    fuse_decoder(
        convert(write_checkpoint(tmp_path / family, family, **settings), converted, weights="int4"), tmp_path
    )
    assert (b"edgeattn/Chain" in (tmp_path / "fused.onnx").read_bytes()) == is_chained
    apart = session(tmp_path, threads=2, trace=tmp_path / "trace")
    np.testing.assert_array_equal(session(tmp_path, threads=2), apart)


@pytest.mark.native
def test_a_backend_in_python_is_entered_on_the_callers_thread(folder):
    class Watching(SimpleBackend):
        name = "watching-threads"

        def attention(self, q, k, v, spec):
            threads.add(threading.current_thread())
            return np.zeros_like(q)

    threads = set()
    edgeattn.register(Watching())
    decoder = Decoder(Fused.read(folder), backend=Watching.name, threads=2)
    with decoder.manager.new() as cache:
        for _ in range(400):  # in a team, the other thread would lead about one step in forty
            decoder.decode(cache, 3)
    assert threads == {threading.current_thread()}


@chained
@pytest.mark.native
def test_damaged_links_are_refused(folder):
    def damaged(change):
        model, attributes = read(folder)
        whole = model.SerializeToString()
        change(attributes["links"].ints)
        (folder / "fused.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(BadInput) as caught:
            session(folder, threads=2)
        (folder / "fused.onnx").write_bytes(whole)
        return str(caught.value)

    def setting(at, value):
        return lambda links: links.__setitem__(at, value(links) if callable(value) else value)

    assert "cut short" in damaged(lambda links: links.pop())
    assert "unknown op" in damaged(setting(0, 3))
    assert "nothing before it" in damaged(setting(2, lambda links: links[LINK + 3]))  # its own result
    assert "nothing before it" in damaged(setting(2, -2))
    assert "lacks an input" in damaged(setting(2, -1))
    assert "wrong type" in damaged(setting(2, 0))  # the ticket
    assert "wrong type" in damaged(setting(4, lambda links: links[3]))  # the codes, for their scales
    assert "fit each other" in damaged(setting(4, lambda links: links[5]))  # the norm, for the scales
    assert "not a constant" in damaged(setting(5, lambda links: links[2]))  # x, for the norm
    assert "no such node" in damaged(setting(LINK + 1, 2))
    assert "do not have the heads" in damaged(setting(LINK + 3, lambda links: links[2]))


@chained
@pytest.mark.parametrize("row", [-2, 1])
@pytest.mark.native
def test_a_row_outside_the_tokens_is_refused(folder, row):
    decoder = Decoder(Fused.read(folder), backend="cpu", threads=2)
    cache = decoder.manager.new()
    decoder.forward([(cache, IDS[:3])])
    decoder._decode._feeds["edgeattn.rows"][0] = row
    with pytest.raises(BadInput, match="not among the tokens"):
        decoder.decode(cache, 5)
    assert len(cache) == 3


@pytest.mark.native
def test_tokens_that_are_not_those_of_the_step_are_refused(folder):
    decoder = Decoder(Fused.read(folder), backend="cpu", threads=2)
    cache = decoder.manager.new()
    decoder.forward([(cache, IDS[:3])])
    feeds = decoder._decode._feeds
    feeds.update({name: x.repeat(2, axis=1) for name, x in feeds.items() if x.ndim == 2})
    with pytest.raises(BadInput, match="not those of the step"):
        decoder.decode(cache, 5)
    assert len(cache) == 3
