"""What the model needs of a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.plan import Ints, LogitsProcessors


@dataclass(slots=True, kw_only=True)
class Batch:
    """The rows of a step, laid end to end. Every tensor is int32, and on the device.

    A batch for a CUDA graph is padded with tokens that are in no row. A back end with a partitioner takes the
    rows from `work` alone, so that a graph's launches do not depend on them.
    """

    tokens: Tensor
    positions: Tensor
    cache_indices: Tensor
    """Where each token's KV goes: its block times the block size, plus its offset in the block."""
    tables: Tensor
    """The block table of every slot, whether or not it has a row."""
    slots: Tensor
    """Each row's slot."""
    lengths: Tensor
    """How many tokens each row has in the cache after this step."""
    starts: Tensor
    """Where each row begins in `tokens`, and where the last one ends."""
    work: Tensor
    """This is what the back end's partitioner made of the rows."""
    decode_only: bool
    """Whether every row has one token."""


class Rows(NamedTuple):
    """A step's rows, on the host."""

    slots: Ints
    counts: Ints
    lengths: Ints
    decode_only: bool


class AttentionShape(NamedTuple):
    """One rank's attention."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.heads // self.kv_heads


class Partitioner(Protocol):
    """Divides a step's attention among the device's processors, once for all layers."""

    def partition(self, rows: Rows) -> NDArray[np.int32]: ...

    def capacity(self, tokens: int) -> int:
        """Returns the most numbers that `partition` gives for a step of this many tokens."""


@dataclass(frozen=True, kw_only=True)
class Weight:
    """A matrix and its bias, as a back end has packed them."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    format: int = 0
    """Only the back end that packed the data knows what this means."""


class HeadNorm(NamedTuple):
    """The RMSNorm of each query and key head, before RoPE."""

    query: Tensor
    key: Tensor
    eps: float


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits pick a token's experts, and weigh them."""

    chosen: int
    normalized: bool = True
    """Whether the weights of a token's experts are made to add up to 1, before the `scale`."""
    sigmoid: bool = False
    """Whether each expert is scored by itself, and not by a softmax over all."""
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    """A token's experts come from this many groups, those whose best two have the highest sum."""


NOT_HELD = -1
"""This stands for the place of a choice whose expert is another rank's."""


class Routes(NamedTuple):
    """A choice is one expert for one token. Its place is its index when they are sorted by expert."""

    weights: Tensor
    """Its shape is [tokens, choices], and it is float32. The other tensors are int32."""
    places: Tensor
    """It has the same shape."""
    tokens: Tensor
    """This has each place's token. Only the places before the last of `starts` are in use."""
    starts: Tensor
    """This has the first place of each expert that is held, and the end of the last one's."""
    experts: int
    """All ranks together have this many."""


Forward = Callable[[Batch], Tensor]


class Backend(Protocol):
    """A back end chooses the dtype of its activations, so only its own operations may touch them."""

    name: str

    def pack_matrix(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        """`matrix` is [outputs, inputs], or a stack of those for `grouped_linear`."""

    def pack_vector(self, vector: Tensor) -> Tensor:
        """Prepares a norm's weight."""

    def embed(self, tokens: Tensor, table: Weight, own: range | None = None) -> Tensor:
        """If the table has only the tokens in `own`, the others get zeros."""

    def linear(self, x: Tensor, weight: Weight) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
        """An `update` is first added to `x`, in place."""

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> None:
        """Multiplies `x` in place."""

    def route(self, logits: Tensor, routing: Routing, correction: Tensor | None, held: range) -> Routes:
        """A float32 `correction` is added to the scores to choose the experts, but not to weigh them."""

    def grouped_linear(self, x: Tensor, weight: Weight, routes: Routes, by_token: bool) -> Tensor:
        """Returns a row for each place, and reads only the experts that have one.

        `x` has a row for each place too or, if it is `by_token`, for each token.
        """

    def combine(self, outputs: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
        """Returns each token's weighted sum of its places' outputs, added to its `shared` output."""

    def rope_and_write(
        self, qkv: Tensor, cache: Tensor, batch: Batch, rope: Tensor, norm: HeadNorm | None
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values to one layer's cache, and returns the queries.

        `qkv` is [tokens, all heads, head size], and `rope` is [positions, cos or sin, head size / 2].
        """

    def partitioner(self, shape: AttentionShape) -> Partitioner | None: ...

    def attention(self, query: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        """Attends causally. The result has the queries' shape."""

    def sample(
        self,
        logits: Tensor,
        settings: NDArray[np.float32],
        keys: NDArray[np.int32],
        processors: LogitsProcessors,
    ) -> Tensor:
        """Draws a token from each row, or -1 if its scores are not finite. The logits stay as they are.

        A row's settings are its temperature, min_p, top_p and top_k. Its randomness is its key's two words.
        """

    def logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        """Returns ids and their logprobs: for each row its own token, and then the likeliest ones."""

    def in_order(self, action: Callable[[Tensor], None], x: Tensor) -> None:
        """Lets foreign code, such as a collective, change `x` in place between two operations."""

    def replayable(self, forward: Forward) -> Forward:
        """Returns a forward pass that may replay its recorded operations.

        Its batches must stay at the same addresses, and its result is valid until its next call.
        """
