"""What the GPU's benchmarks share: uneven rows, timing, and the limits of the card itself."""

import functools
import math
import random
import time
from collections.abc import Callable, Iterator

import torch

from disagg_worker.model.graphs import CudaGraphs
from tests.support.shapes import QWEN_8B

Measure = Callable[[], float]
Rows = Iterator[tuple[str, Callable[[str], None]]]
"""Each row's name, and a function that measures it and prints it under that name."""

DEVICE = torch.device("cuda")
DTYPE = torch.bfloat16
BLOCK = 16
TOKEN_BYTES = QWEN_8B.layers * QWEN_8B.kv_heads * 2 * QWEN_8B.head_size * DTYPE.itemsize
_LEFT_FREE = 5 * 2**30  # for a step, and for the copy and the product that a row is measured against


def processors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count


def blocks_that_fill_the_card() -> int:
    """A pool of this size is far beyond what the L2 cache and the TLB cover, as a worker's is."""
    torch.cuda.empty_cache()
    return (torch.cuda.mem_get_info()[0] - _LEFT_FREE) // (BLOCK * TOKEN_BYTES)


def uneven_lengths(count: int) -> list[int]:
    """The median is 700 tokens, and the longest of 256 is about ten times that."""
    chance = random.Random(0)
    return [min(8000, math.ceil(chance.lognormvariate(math.log(700), 0.9))) for _ in range(count)]


def speed(amount: float, work: Callable[[], object], repeats: int = 10) -> Measure:
    def measure() -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        return amount * repeats / (time.perf_counter() - began)

    return measure


def replayed(work: Callable[[], object]) -> Callable[[], object]:
    """Makes launching cost no time, as it is in a step."""
    return CudaGraphs()(work)


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


@functools.cache
def copy_bandwidth() -> Measure:
    source, target = noise(2, 2**29)
    return speed(2 * source.nbytes / 1e9, lambda: target.copy_(source))


@functools.cache
def matrix_rate() -> Measure:
    square = noise(8192, 8192)
    return speed(2 * 8192**3 / 1e12, lambda: square @ square.T)
