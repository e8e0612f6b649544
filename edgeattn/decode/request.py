"""What a caller asks of the scheduler, and how far that has got."""

from dataclasses import dataclass, field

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
    stops: set[int] = field(default_factory=set)
    """Lengths of the cache at which a slice ends, for a snapshot."""


class DecodeRequest:
    """One answer, or one `feed`. It is added to the scheduler anew for each token that it wants."""

    def __init__(self, sequence: CachedSequence, settled: int = 0) -> None:
        """`settled` counts the tokens of an answer's prompt with which a retry or the next turn starts."""
        self.sequence, self.settled = sequence, settled
        self.has_begun = False
        self.certain = MAX_TOKENS
        """How many of its tokens are sure to stay. The others may yet turn out to begin a stop string."""
        self.tokens, self.rows = NO_TOKENS, 1
        self.after: Array | None = None
        self.draft: list[int] = []
        """Guesses at the next tokens. Once it is served: those that the step had room for."""
        self.with_draft: Array | None = None
        """What its sequence was last given, if that ended with a draft."""
        self.pending = False
        """Whether logits are wanted. Until this is false again, only the scheduler may touch the request."""
        self.thread = 0
        """The one that wants them."""
        self.served_at = 0.0
        self.prefill: Prefill | None = None
        self.logits = NO_TOKENS
        self.error: Exception | None = None

    def result(self) -> Array:
        """float32 (vocab,), or (rows, vocab) for several rows or with a draft. Raises what kept them away."""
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
