"""What the op takes, and how it refuses the rest."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import edgeattn
from support import missing

normal = np.random.default_rng(0).standard_normal
Q, K, V = normal((2, 4, 3, 8), "f"), normal((2, 2, 5, 8), "f"), normal((2, 2, 5, 6), "f")
HUGE = np.broadcast_to(np.float32(0), (2, 2, 2**31, 8))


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
        ({"mask": np.ones((3, 4), bool)}, r"mask has shape \(3, 4\).*\(2, 4, 3, 5\)"),
        ({"mask": np.ones((3, 5), int)}, "mask has type int64"),
        ({"window": 2}, "window=2 needs causal"),
        ({"window": 0, "causal": True}, "window is 0"),
        ({"causal": "no"}, "causal must be True or False"),
        ({"scale": float("nan")}, "scale must be a finite number"),
        ({"softcap": -1}, "softcap must be positive"),
        ({"alibi": [1, 2, 3]}, r"alibi has shape \(3,\).*\(4,\)"),
        ({"alibi": [1, 2, 3, np.inf]}, "alibi must be finite"),
        ({"output_scale": 0}, "output_scale"),
        ({"kv": "int4"}, "kv is 'int4'.*int8, float16, float32"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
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
        ({"query_lens": [4, -1]}, r"query_lens\[1\] is -1"),
        ({"query_lens": [1, 1]}, "queries: 2 against 3"),
        ({"k_descale": [1, 2, 3]}, r"k_descale has shape \(3,\).*\(2, 2\)"),
    ],
)
def test_paged_attention_names_the_argument_and_both_values(changes, message):
    edgeattn.paged_attention(**PAGED)
    with pytest.raises(edgeattn.Error, match=message):
        edgeattn.paged_attention(**PAGED | changes)


@pytest.mark.parametrize("kv", [None, "int8"])
def test_no_queries_give_nothing_and_no_keys_give_zeros(kv):
    assert edgeattn.attention(Q[:, :, :0], K, V, kv=kv).shape == (2, 4, 0, 6)
    assert edgeattn.attention(Q[:0], K[:0], V[:0], kv=kv).shape == (0, 4, 3, 6)
    np.testing.assert_array_equal(
        edgeattn.attention(Q, K[:, :, :0], V[:, :, :0], kv=kv), np.zeros((2, 4, 3, 6))
    )


class OnlyDlpack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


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
    assert out.dtype.name == dtype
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
