"""From logits to a token: repetition penalty, temperature, top-k, then top-p, as transformers orders them.

All but the penalty is in runtime/sampling.c.
"""

import ctypes
import functools
import random
from ctypes import POINTER, Structure, c_double, c_int64, c_uint64, c_void_p
from typing import Any

import numpy as np

from edgeattn.errors import Error
from edgeattn.op import Array
from edgeattn.plugin import native
from edgeattn.runtime.bridge import has_x86_kernels, library
from edgeattn.text.options import Settings

_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-6, 1e30


class _State(Structure):
    _fields_ = (("temperature", c_double), ("top_p", c_double), ("top_k", c_int64), ("random", c_uint64))


class Sampler:
    def __init__(self, settings: Settings, prompt: Array) -> None:
        greedy = settings.temperature < _LEAST_TEMPERATURE or settings.top_k == 1
        temperature = 0 if greedy else min(settings.temperature, _MOST_TEMPERATURE)
        state = _State(
            temperature, settings.top_p, settings.top_k, random.Random(settings.seed).getrandbits(64)
        )
        self._sample = functools.partial(_function(), ctypes.pointer(state))
        self._penalty = settings.repetition_penalty
        self._seen = None if self._penalty == 1 else np.unique(prompt).astype(np.intp)

    def __call__(self, logits: Array) -> int:
        """Contiguous float32 (vocab,), which it leaves as they are."""
        assert logits.strides == (4,)
        if self._seen is not None:
            logits, seen = logits.copy(), logits[self._seen]
            logits[self._seen] = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        token: int = self._sample(native.address(logits), len(logits))
        if token < 0:
            raise Error(
                f"the model's logits hold {logits.max()}: check its weights, or try float32 weights and cache"
            )
        if self._seen is not None and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token


def _function() -> Any:
    function = library().ea_sample_avx2 if has_x86_kernels() else library().ea_sample
    function.argtypes, function.restype = (POINTER(_State), c_void_p, c_int64), c_int64
    return function
