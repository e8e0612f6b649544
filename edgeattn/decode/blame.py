"""Tell a backend that computes NaN from a model that does. It runs only once logits have been refused."""

from contextlib import closing, suppress

import numpy as np

from edgeattn.decode.decoder import Decoder
from edgeattn.decode.prefix_cache import CachedSequence
from edgeattn.decode.scheduler import Scheduler
from edgeattn.errors import Error
from edgeattn.op import Array

_FIRST_TOKENS = 8
_MEND_THE_MODEL = "check its weights, or try float32 weights and cache"


def blame(scheduler: Scheduler, sequence: CachedSequence, tokens: Array, value: float) -> Error:
    """The error for tokens whose logits hold `value`. A second backend runs the same tokens."""
    with scheduler.lock:
        tokens = scheduler.capacity.window(sequence, tokens, len(tokens) - 1).tokens
        sequence.drop()  # its keys must not be reused
        scheduler.trim()
        own = scheduler.failover.decoder.manager.backend
        with suppress(Error), closing(scheduler.failover.open_another()) as second:
            # Bad weights mostly show at once, which spares a slow backend a long prompt.
            if not (_is_finite(second, tokens[:_FIRST_TOKENS]) and _is_finite(second, tokens)):
                return Error(f"the model's logits hold {value}: {_MEND_THE_MODEL}")
            return Error(
                f"backend {own} computed {value} where backend {second.manager.backend} gives finite logits: "
                f"choose another backend, and report what `edgeattn check {own}` says to its authors"
            )
    return Error(
        f"the model's logits hold {value} on backend {own}: run `edgeattn check {own}`, "
        f"and if that passes, {_MEND_THE_MODEL}"
    )


def _is_finite(decoder: Decoder, tokens: Array) -> bool:
    with decoder.manager.new() as cache:
        return bool(np.isfinite(decoder.forward([(cache, tokens)]).max()))
