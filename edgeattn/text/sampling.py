"""From logits to a token, in transformers' order: the processors, temperature, top-k, top-p, then min-p.

All but the processors is in sampling.c.
"""

import functools
import random
from ctypes import CDLL, Structure, byref, c_bool, c_double, c_int64, c_uint64, c_void_p
from typing import Any

import numpy as np

from edgeattn.errors import Error
from edgeattn.files import installed_file
from edgeattn.op import Array
from edgeattn.plugin import native
from edgeattn.plugin.cores import forced_isa
from edgeattn.text.guide import Guide
from edgeattn.text.options import Settings
from edgeattn.text.processors import LogitsProcessor

_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-6, 1e30


class NotFinite(Error):
    """`decode.blame` finds out whose fault it is."""


class _State(Structure):
    _fields_ = (
        ("temperature", c_double),
        ("top_p", c_double),
        ("min_p", c_double),
        ("top_k", c_int64),
        ("random", c_uint64),
    )


class Sampler:
    def __init__(self, settings: Settings, prompt: Array, guide: Guide | None = None) -> None:
        self._guide = guide
        greedy = settings.temperature < _LEAST_TEMPERATURE or settings.top_k == 1
        temperature = 0 if greedy else min(settings.temperature, _MOST_TEMPERATURE)
        seed = random.Random(settings.seed).getrandbits(64)
        self._state = byref(_State(temperature, settings.top_p, settings.min_p, settings.top_k, seed))
        self._sample = _function(forced_isa())
        self._process = LogitsProcessor(settings, prompt) if LogitsProcessor.is_needed(settings) else None

    def __call__(self, logits: Array) -> int:
        """Contiguous float32 (vocab,), which it leaves as they are."""
        assert logits.strides == (4,)
        scores = logits if self._process is None else self._process(logits)
        token = self._draw(scores)
        if self._guide is not None and token >= 0 and not self._guide.allows(token):
            token = self._draw(self._guide.masked(scores))
        if token < 0 and np.isfinite(logits.max()):
            raise Error("the model's generation config leaves no token that may come next: ban fewer in it")
        if token < 0:
            raise NotFinite(f"the logits hold {logits.max()}")
        if self._process is not None:
            self._process.add(token)
        if self._guide is not None:
            self._guide.add(token)
        return token

    def _draw(self, scores: Array) -> int:
        token: int = self._sample(self._state, c_void_p(native.address(scores)), c_int64(len(scores)))
        return token


@functools.cache
def _function(isa: str) -> Any:
    """Its arguments must be ctypes' own objects: converting them by `argtypes` is slower."""
    library = CDLL(str(installed_file("edgeattn.text", "libedgeattn_sampling.so")))
    library.ea_has_avx2.restype = c_bool
    function = library.ea_sample_avx2 if isa != "portable" and library.ea_has_avx2() else library.ea_sample
    function.restype = c_int64
    return function
