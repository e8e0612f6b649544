"""What a fused graph needs from the runtime. With the graph, it is all that the runtime reads.

    FusedAttention(ticket, q, k?, v?, mask?, bias?, cos?, sin?) -> out        attribute: index

    ticket    int64 scalar, by which the node finds the run that it is part of
    q, k, v   float32 (batch, tokens, heads * dim) or (batch, tokens, heads, dim); the step's tokens only
    mask      bool, or `bias` float32: (batch, heads, queries, keys), where any size may be 1
    cos, sin  float32 (..., pairs), a row for each token
    out       float32 (batch, tokens, heads * value_dim)

Everything else about the node is `Manifest.attentions[index]`.
"""

from dataclasses import dataclass, field
from typing import Literal

from edgeattn.errors import BadInput
from edgeattn.op import KV, AttentionSpec, checks
from edgeattn.program.feeds import Feeds

VERSION = 1
DOMAIN, OP = "edgeattn", "FusedAttention"

# The inputs that fusing may add to a graph. All are int64.
TICKET = "edgeattn.ticket"
POSITIONS = "edgeattn.positions"  # (batch, tokens): where each stands in its sequence
FIRST_PROMPT = "edgeattn.first_prompt"  # (): 1 if the step begins every sequence, with no padding on the left
REAL_KEYS = "edgeattn.real_keys"  # (batch, 1, 1, keys or 1): 0 for the padding of a first prompt
ROWS = "edgeattn.rows"  # (rows,): the tokens whose logits are wanted
LENGTH = "edgeattn.length"  # (): the sequence's length once the whole prompt is in
SHAPE_OF = "edgeattn.shape_of."  # and the name of a past that the graph no longer takes

# The inputs that exporters agree on.
INPUT_IDS, ATTENTION_MASK, POSITION_IDS = "input_ids", "attention_mask", "position_ids"
LOGITS_TO_KEEP = ("num_logits_to_keep", "logits_to_keep")


@dataclass(frozen=True)
class Attention:
    """One fused node. The fields that `AttentionSpec` also has mean the same."""

    name: str
    form: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    dtype: str = "float32"
    """What the source graph kept keys and values in."""
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    sinks: tuple[float, ...] | None = None
    rope_dim: int = 0
    """The channels that the node itself turns."""
    interleaved: bool = False
    rope_switches: bool = False
    """Whether the graph chooses its angles by the length of the sequence."""
    packed: bool = False
    """Each token of q holds its queries, then its keys, then its values."""
    mask: Literal["none", "padding", "tensor"] = "none"
    cache: int = 0
    """An index into `Manifest.caches`."""
    layer: int = 0
    past: tuple[str, str] | None = None
    """The source's inputs for keys and values, which the cache now stands for."""
    present: tuple[str, str] | None = None
    evicts: bool = False
    """Past and present are a buffer of fixed size that holds the latest tokens."""
    fed_sinks: str | None = None
    """An input of the source that holds the sinks. `sinks` are then zeros, until a run brings them."""
    shared: bool = False
    """It brings no keys or values, and attends to those that an earlier attention put in the same `layer`."""

    def spec(self, kv: KV) -> AttentionSpec:
        sizes = (self.heads, self.kv_heads, self.head_dim, self.value_dim)
        if not 0 <= self.rope_dim <= self.head_dim:
            raise BadInput(f"RoPE turns {self.rope_dim} channels of a head of {self.head_dim}")
        options = {name: getattr(self, name) for name in ("causal", "scale", "window", "softcap", "sinks")}
        return checks.spec(*sizes, kv=kv, **options)


@dataclass(frozen=True)
class Total:
    """GroupQueryAttention's total_sequence_length, as the sum of these."""

    constant: int = 0
    sizes: tuple[tuple[str, int], ...] = ()
    """Each is (input, axis)."""
    fed: str | None = None
    """An input that holds a number."""
    longest: bool = False
    """Whether the length of the longest row is added."""


@dataclass(frozen=True)
class Cache:
    """Attentions that run together, over the same tokens."""

    kind: Literal["scratch", "fresh", "growing", "fixed", "packed"]
    """
    scratch  nothing outlives the node
    fresh    present is the step's tokens
    growing  present is past and the step's tokens, padding included
    fixed    past is read and nothing is added
    packed   as growing, but padding takes no slot, and `lengths` tells which tokens are real
    """
    lengths: str | None = None
    """An input: each row's last position (batch,), or with `from_mask` a mask (batch, tokens)."""
    from_mask: bool = False
    tokens: tuple[str, int] | None = None
    """With `lengths`: the input and axis that count the step's tokens."""
    store: int = 0
    """Caches that run in the same step differ in this. Others may share their memory."""
    total: Total | None = None
    """With `lengths`."""


@dataclass(frozen=True)
class Left:
    """An attention that stays in onnxruntime."""

    node: str
    reason: str


@dataclass(frozen=True)
class Port:
    """An input or output of the source."""

    name: str
    type: str
    """As onnxruntime spells it: "tensor(float)"."""
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Agreement:
    """A size, as (input, axis), that the rewrite took to be the sum of others."""

    size: tuple[str, int]
    parts: tuple[tuple[str, int], ...]
    when: tuple[str, bool] | None = None
    """Only while this input has this value."""


@dataclass(frozen=True)
class Unfused:
    """A layer of a decoder whose attention was left, so that its past and present stay tensors."""

    past: tuple[str, str]
    present: tuple[str, str]
    kv_heads: int
    head_dim: int
    value_dim: int


@dataclass(frozen=True)
class Recurrence:
    """What a layer of a decoder keeps beside keys and values: float32 of a fixed size, zeros at first."""

    past: str
    present: str
    """The fused graph's input and output for it, which have a batch of one."""
    shape: tuple[int, ...]
    """As the program's op has it."""
    transposed: bool = False
    """Whether the graph has the last two axes the other way round."""


@dataclass(frozen=True)
class Generation:
    """Set for a graph from `fuse_decoder`, which takes one row of tokens and has the logits of ROWS."""

    logits: str
    vocab_size: int
    mixes_sequences: bool
    """Whether that row may hold the tokens of several sequences."""
    unfused: tuple[Unfused, ...] = ()
    weight_nbytes: int = 0
    """Of the weights that each step reads whole."""
    rope_switch: int | None = None
    """A sequence longer than this turns all of its tokens by other angles, as Phi-3's does."""
    feeds: Feeds | None = None
    """What the program's host graph gives. With them, nothing needs to run that graph."""
    states: tuple[Recurrence, ...] = ()


@dataclass(frozen=True)
class Manifest:
    attentions: tuple[Attention, ...]
    caches: tuple[Cache, ...]
    left: tuple[Left, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights_folder: str = "."
    """Absolute, or relative to the manifest."""
    weights: dict[str, int] = field(default_factory=dict)
    """The files there that the graph reads, with their sizes."""
    context_length: int | None = None
    """The rows of the shortest table that positions look up."""
    vocabulary: int | None = None
    """The rows of the table that token ids look up."""
    agreements: tuple[Agreement, ...] = ()
    binary_inputs: tuple[str, ...] = ()
    """Masks that the rewrite took to hold only 0 and 1."""
    rounds_activations: bool = False
    """Whether the graph quantizes activations, which magnifies any small difference before that."""
    generation: Generation | None = None
    smoothing: tuple[str, ...] | None = None
    """For each attention, then each unfused layer: the log2 of its factors, as int8 in hex. "" for none.

    None until the model is calibrated.
    """
    obstacle: str | None = "it was not lowered"
    """Why there is no program, with which a device could run the whole model. None if there is one."""
    version: int = VERSION
