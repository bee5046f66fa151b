"""What the model needs of a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(slots=True, kw_only=True)
class Batch:
    """The rows of a step, laid end to end. Every tensor is int32, and on the device."""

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
    decodes: int
    """This many rows at the start have one token each."""
    longest: int
    """The most tokens that any row has."""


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


Forward = Callable[[Batch], Tensor]


class Backend(Protocol):
    """A back end chooses the dtype of its activations, so only its own operations may touch them."""

    name: str

    def pack_matrix(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        """`matrix` is [outputs, inputs]."""

    def pack_vector(self, vector: Tensor) -> Tensor:
        """Prepares a norm's weight."""

    def embed(self, tokens: Tensor, table: Weight, own: range | None = None) -> Tensor:
        """If the table has only the tokens in `own`, the others get zeros."""

    def linear(self, x: Tensor, weight: Weight) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
        """An `update` is first added to `x`, in place."""

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def rope_and_write(
        self, qkv: Tensor, cache: Tensor, batch: Batch, rope: Tensor, norm: HeadNorm | None
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values to one layer's cache, and returns the queries.

        `qkv` is [tokens, all heads, head size], and `rope` is [positions, cos or sin, head size / 2].
        """

    def attention(self, query: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        """Attends causally. The result has the queries' shape."""

    def sample(self, scores: Tensor, settings: NDArray[np.float32], keys: NDArray[np.int32]) -> Tensor:
        """Draws a token from each row of float32 scores, or -1 if they are not finite.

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
