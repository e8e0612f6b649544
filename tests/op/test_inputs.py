"""What the op takes, and how it refuses the rest."""

import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import edgeattn
from support import missing

normal = np.random.default_rng(0).standard_normal
Q, K, V = normal((2, 4, 3, 8), "f"), normal((2, 2, 5, 8), "f"), normal((2, 2, 5, 6), "f")
HUGE = np.broadcast_to(np.float32(0), (2, 2, 2**31, 8))
HUGE_DOUBLES, WIDE = np.broadcast_to(0.0, (2, 2, 2**40, 8)), np.zeros((2, 2, 5, 512), "f")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[0]}, r"q has shape \(4, 3, 8\), but needs 4 axes"),
        ({"q": Q.astype(int)}, "q has type int64"),
        ({"k": "keys"}, r"k has shape \(\)"),
        ({"v": [[1.0], [1.0, 2.0]]}, "v is not an array"),
        ({"q": Q[:, :3]}, "3 heads.*2 heads"),
        ({"q": Q[:1]}, "batch size: 1 against 2"),
        ({"q": Q[..., :7]}, "head size: 7 against 8"),
        ({"v": V[:, :, :4]}, r"\(2, 2, 5\) against \(2, 2, 4\)"),
        ({"v": np.zeros((2, 2, 5, 513), "f")}, "v is 513.*512"),
        ({"k": HUGE, "v": HUGE}, f"keys.*{2**32}.*{2**30}"),
        ({"k": HUGE_DOUBLES, "v": HUGE_DOUBLES}, f"keys.*{2**41}.*{2**30}"),
        ({"q": np.broadcast_to(Q[:, :1, :1], (2, 2**27, 2**29, 8)), "v": WIDE}, f"result.*{2**66}"),
        (dict.fromkeys("qkv", np.zeros((2**40, 1, 0, 8), "f")), f"batch size is {2**40}.*{2**30}"),
        ({"q": Q[:0], "k": K[:0], "v": V[:0], "mask": np.ones((3, 4))}, r"\(3, 4\).*\(0, 4, 3, 5\)"),
        ({"mask": np.ones((3, 4), bool)}, r"mask has shape \(3, 4\).*\(2, 4, 3, 5\)"),
        ({"mask": np.ones((3, 5), int)}, "mask has type int64"),
        ({"window": 2}, "window=2 needs causal"),
        ({"window": 0, "causal": True}, "window is 0"),
        ({"causal": "no"}, "causal must be True or False"),
        ({"scale": float("nan")}, "scale must be a finite number"),
        ({"softcap": -1}, "softcap must be positive"),
        ({"alibi": [1, 2, 3]}, r"alibi has shape \(3,\).*\(4,\)"),
        ({"alibi": [1, 2, 3, np.inf]}, "alibi must be finite"),
        ({"sinks": 1e300}, r"sinks must be finite as a float32.*1e\+300"),
        ({"softcap": 3e38}, r"softcap is 3e\+38.*1e\+20"),
        ({"softcap": 1e-40}, "softcap is 1e-40.*1e-20"),
        ({"dtype": ("f", -1)}, "dtype is"),
        ({"output_scale": 0}, "output_scale"),
        ({"kv": "int2"}, "kv is 'int2'.*int8, int4, float16, float32"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"allocator": 3}, "allocator must be.*not 3"),
        ({"threads": 0}, "threads is 0"),
        ({"backend": "cuda"}, "no backend 'cuda'.*cpu"),
        ({"backend": "cpu:1"}, "no device cpu:1.*cpu:0"),
    ],
)
def test_attention_names_the_argument_and_both_values(changes, message):
    with pytest.raises(edgeattn.Error, match=message):
        edgeattn.attention(**{"q": Q, "k": K, "v": V, **changes})


PAGED = {
    "q": normal((3, 4, 8), "f"),
    "key_pages": normal((6, 4, 2, 8), "f"),
    "value_pages": normal((6, 4, 2, 8), "f"),
    "query_lens": [1, 2],
    "kv_lens": [3, 8],
    "key_table": [[0, -1], [5, 2]],
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_table": [[0, 0], [5, 6]]}, r"key_table\[1, 1\] is 6.*6 pages"),
        ({"value_table": [[-1, 0], [0, 0]]}, r"value_table\[0, 0\] is -1"),
        ({"key_table": [[2**32, 0], [0, 0]]}, f"is {2**32}"),
        ({"key_table": [[0.0, 0.0], [0.0, 0.0]]}, "key_table is float64"),
        ({"kv_lens": [3, 9]}, r"kv_lens\[1\] is 9.*hold 8"),
        ({"kv_lens": [3, 2**32 + 1]}, rf"kv_lens\[1\] is {2**32 + 1}"),
        ({"kv_lens": [3, 2**70]}, f"kv_lens is {2**70}"),
        ({"query_lens": [4, -1]}, r"query_lens\[1\] is -1"),
        ({"query_lens": [1, 1]}, "queries: 2 against 3"),
        ({"k_descale": [1, 2, 3]}, r"k_descale has shape \(3,\).*\(2, 2\)"),
    ],
)
def test_paged_attention_names_the_argument_and_both_values(changes, message):
    edgeattn.paged_attention(**PAGED)
    with pytest.raises(edgeattn.Error, match=message):
        edgeattn.paged_attention(**PAGED | changes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: edgeattn.Rope.from_theta(80 * 0.4), "dim must be a whole number, not 32.0"),
        (lambda: edgeattn.Rope.from_theta(1), "dim is 1"),
        (lambda: edgeattn.Rope.from_theta(8, "1e4"), "theta must be a finite number"),
        (lambda: edgeattn.Rope.from_theta(8, 0), "theta must be positive"),
        (lambda: edgeattn.Rope([[1], [1, 2]]), "frequencies is not an array"),
        (lambda: edgeattn.Rope([1, np.nan]), "one finite frequency"),
        (lambda: edgeattn.Rope([1], interleaved="no"), "interleaved must be True or False"),
    ],
)
def test_a_rope_names_what_is_wrong(make, message):
    with pytest.raises(edgeattn.Error, match=message):
        make()


def test_a_rope_of_numpy_s_values_is_the_plain_one():
    """Its fields go into a file's JSON."""
    rope = edgeattn.Rope.from_theta(np.int64(8), np.float32(500), interleaved=np.True_)
    assert rope == edgeattn.Rope.from_theta(8, 500, interleaved=True) and rope.interleaved is True


@pytest.mark.parametrize("kv", [None, "int8"])
def test_no_queries_give_nothing_and_no_keys_give_zeros(kv):
    assert edgeattn.attention(Q[:, :, :0], K, V, kv=kv).shape == (2, 4, 0, 6)
    assert edgeattn.attention(Q[:0], K[:0], V[:0], kv=kv, mask=np.ones((3, 5))).shape == (0, 4, 3, 6)
    np.testing.assert_array_equal(
        edgeattn.attention(Q, K[:, :, :0], V[:, :, :0], kv=kv), np.zeros((2, 4, 3, 6))
    )


@pytest.mark.parametrize("softcap", [1e-20, 1e20])
def test_the_extremes_of_softcap_compute(softcap):
    q = Q * np.float32([0, 1, 1])[:, None]
    expected = edgeattn.attention(q, K, V, scale=0 if softcap < 1 else None)
    np.testing.assert_allclose(edgeattn.attention(q, K, V, softcap=softcap), expected, atol=1e-5)


def peak_bytes(call):
    call()
    tracemalloc.start()
    out = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return out, peak


@pytest.mark.parametrize("dtype", ["f8", ">f4", ">f2"])
def test_a_pool_that_needs_converting_is_converted_only_where_it_is_read(dtype):
    pool = np.zeros((20_000, 4, 2, 8), dtype)
    pool[:6] = PAGED["key_pages"]
    out, peak = peak_bytes(
        lambda: edgeattn.paged_attention(**PAGED | {"key_pages": pool, "value_pages": pool})
    )
    assert peak < pool.nbytes / 10
    small = dict.fromkeys(("key_pages", "value_pages"), pool[:6].astype("f"))
    np.testing.assert_allclose(out, edgeattn.paged_attention(**PAGED | small), atol=1e-5)


def test_dense_keys_go_into_an_int8_cache_with_no_copy_on_the_way():
    k = np.ones((1, 2, 8192, 64), "f")
    out, peak = peak_bytes(lambda: edgeattn.attention(k[:, :, :1], k, k, kv="int8", backend="cpu"))
    assert peak < k.nbytes / 10
    np.testing.assert_allclose(out, 1, atol=0.01)


def test_bfloat16_by_name_needs_no_import():
    script = "import edgeattn; x = [[[[1.0]]]]; print(edgeattn.attention(x, x, x, dtype='bfloat16').dtype)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "bfloat16\n"


class OnlyDlpack:
    def __init__(self, x):
        self.x = x

    def __dlpack__(self, **options):
        return self.x.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.x.__dlpack_device__()


class OnlyArray:
    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return self.x


@pytest.mark.parametrize(
    "wrap", [OnlyDlpack, OnlyArray, np.ndarray.tolist, np.asfortranarray, lambda x: x.astype(">f4")]
)
def test_anything_like_an_array_gives_the_same(wrap):
    np.testing.assert_array_equal(edgeattn.attention(*map(wrap, (Q, K, V))), edgeattn.attention(Q, K, V))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_torch_tensors_give_what_torch_gives(dtype):
    try:
        import torch
    except ImportError:
        missing("torch is not installed: it is in the `compare` extra")
    q, k, v = (torch.tensor(x, dtype=getattr(torch, dtype), requires_grad=True) for x in (Q, K, V))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), enable_gqa=True
    )
    out = edgeattn.attention(q, k, v)
    assert out.dtype.name == edgeattn.attention(Q, K, V, dtype=q.dtype).dtype.name == dtype
    np.testing.assert_allclose(
        out.astype("f"), expected.detach(), atol=4 * float(ml_dtypes.finfo(out.dtype).eps)
    )


def test_the_op_and_the_cache_import_no_onnx():
    script = (
        "import sys, numpy, edgeattn; x = numpy.ones((1, 1, 1, 8)); edgeattn.attention(x, x, x, kv='int8');"
        "edgeattn.CacheManager(layers=1, kv_heads=1, head_dim=8);"
        "print([m for m in sys.modules if 'onnx' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
