"""What a caller asks of the scheduler, and how far that has got."""

from dataclasses import dataclass

from edgeattn.decode.prefix_cache import NO_TOKENS, CachedSequence
from edgeattn.op import Array
from edgeattn.op.spec import MAX_TOKENS


@dataclass
class Prefill:
    """The state of a request that needs more than one new token, or whose step has failed."""

    old_limit: int | None
    """The sequence's. It gets that back unless the logits come."""
    reused: int
    """How many first tokens needed no work."""
    computed: int = 0
    chunk_size: int = MAX_TOKENS
    """Lowered when memory is short."""
    last_chunk: int = 1
    """How many tokens its latest step tried."""
    rows_done: int = 0


class DecodeRequest:
    """One answer, or one `feed`. It is added to the scheduler anew for each token that it wants."""

    def __init__(self, sequence: CachedSequence) -> None:
        self.sequence = sequence
        self.tokens, self.rows = NO_TOKENS, 1
        self.after: Array | None = None
        self.pending = False
        """Whether logits are wanted. Until this is false again, only the scheduler may touch the request."""
        self.thread = 0
        """The one that wants them."""
        self.served_at = 0.0
        self.prefill: Prefill | None = None
        self.logits = NO_TOKENS
        self.error: Exception | None = None

    def result(self) -> Array:
        """float32 (vocab,), or (rows, vocab) for several rows. Raises what kept the logits from coming."""
        if self.error is None:
            return self.logits
        try:
            raise self.error
        finally:
            self.error = None  # its traceback holds this request

    def give_up(self, error: Exception) -> None:
        if self.prefill:
            self.sequence.limit = self.prefill.old_limit
        self.error = error
        self.pending = False
