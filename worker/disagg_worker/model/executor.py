"""Running the model over the paged cache: eagerly, or as a captured graph when every row decodes."""

import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from disagg_worker.model.inputs import Inputs, Row
from disagg_worker.model.transformer import Transformer

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]


class _Padding(NamedTuple):
    tokens: list[int]
    start: int
    blocks: list[int]


class CudaGraphs:
    """Captures into one memory pool, so a replay's result is valid only until the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, forward: Replay) -> Replay:
        forward()  # compiles, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            result = forward()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def batch_buckets(largest: int) -> list[int]:
    """Sizes to pad a decode batch to. Past 8, less than a third of a batch is padding."""
    sizes = {size for power in range(13) for size in (2**power, 3 * 2**power) if size < largest}
    return sorted(sizes | {largest})


class Executor:
    @torch.inference_mode()
    def __init__(
        self,
        model: Transformer,
        blocks: int,
        block_size: int,
        max_rows: int,
        max_tokens: int,
        capture: Capture | None = None,
    ) -> None:
        self.model = model
        # One more block than the ledger knows of, for padding rows to write to.
        self._cache = model.new_cache(blocks + 1, block_size)
        self.blocks = self._cache[:blocks]
        self._padding = _Padding([0], 0, [blocks])
        self._block_size, self._max_tokens = block_size, max_tokens
        max_rows = min(max_rows, max_tokens)
        self._inputs = Inputs(
            max_rows, max_tokens, -(-model.max_length // block_size), block_size, model.device
        )
        self._buckets = batch_buckets(max_rows) if capture else []
        self._graphs: dict[int, Replay] = {}
        for size in reversed(self._buckets):  # the smaller ones reuse the largest one's memory
            assert capture
            self._graphs[size] = capture(self._decode_step(size))

    @torch.inference_mode()
    def run(self, rows: Sequence[Row], wanted: list[int]) -> Tensor:
        """Writes the rows' KV, and returns the logits after each row whose index is in `wanted`."""
        if self._graphs and len(rows[-1].tokens) == 1:
            size = self._buckets[bisect.bisect_left(self._buckets, len(rows))]
            batch = self._inputs.build([*rows, *[self._padding] * (size - len(rows))])
            hidden = self._graphs[size]()
        else:
            batch = self._inputs.build(rows)
            hidden = self.model.forward(batch, self._cache)
        if not wanted:
            return hidden.new_empty(0, self.model.shape.vocab_size)
        if len(wanted) == len(rows) <= batch.decodes:
            return self.model.head(hidden[: len(rows)])
        return self.model.head(hidden[torch.from_numpy(batch.counts.cumsum()[wanted] - 1)])

    def wait(self) -> None:
        """Until this returns, the last run's KV may not be in memory yet."""
        if self.model.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    @torch.inference_mode()
    def fill_with_noise(self) -> None:
        """Makes every block safe to attend to without a prefill. Fresh memory may hold a NaN."""
        self._cache.copy_(torch.randn_like(self._cache[0]))

    def warm_up(self, tokens: int) -> None:
        """Runs a decode and a step of this many prompt tokens, so that no request waits for a compile."""
        self.run([self._padding], [0])
        self.wait()
        length = min(tokens, self._max_tokens, self.model.max_length)
        self.run([_Padding([0] * length, 0, self._padding.blocks * -(-length // self._block_size))], [0])
        self.wait()

    def _decode_step(self, size: int) -> Replay:
        batch = self._inputs.build([self._padding] * size)
        return lambda: self.model.forward(batch, self._cache)
