"""A connector's threads copy blocks between the pool and host memory through this module."""

import numpy as np
import torch
from torch import Tensor

from disagg_worker.connectors.interface import Buffer
from disagg_worker.kernels.kv_cache import KVCache


class BlockIO:
    """A copy has ended when its call returns. The caller sees to it that no step touches the block."""

    def __init__(self, cache: KVCache) -> None:
        self._blocks = cache.data.flatten(1)
        # On the engine's stream, each copy would wait for a step.
        self._stream = torch.cuda.Stream(cache.data.device) if cache.data.is_cuda else None

    def read(self, block: int) -> bytes:
        if self._stream is None:
            return self._blocks[block].numpy().tobytes()
        staging = self._staging()
        self._copy(staging, self._blocks[block])
        return staging.numpy().tobytes()

    def write(self, block: int, data: Buffer) -> None:
        given = np.frombuffer(data, np.uint8)
        size = self._blocks.shape[1]
        if len(given) != size:
            raise ValueError(f"a block has {size} bytes, and {len(given)} were written")
        if self._stream is None:
            self._blocks[block].numpy()[:] = given
            return
        staging = self._staging()
        staging.numpy()[:] = given
        self._copy(self._blocks[block], staging)

    def _staging(self) -> Tensor:
        """Returns a block's worth of pinned memory, which torch keeps for the next copy."""
        # A new thread is on GPU 0, where its first call would open a context, whichever GPU is this rank's.
        torch.cuda.set_device(self._blocks.device)
        return torch.empty(self._blocks.shape[1], dtype=torch.uint8, pin_memory=True)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        done = torch.cuda.Event(blocking=True)  # A blocking event waits without spinning on a core.
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
            done.record()
        done.synchronize()
