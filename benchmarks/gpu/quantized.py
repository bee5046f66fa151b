"""Products with quantised weights, in the shape of an 8B model's MLP."""

from benchmarks.gpu import card
from benchmarks.gpu.card import DEVICE, DTYPE, Measure
from disagg_worker.kernels.interface import Backend
from tests.support.kernels import random_quantized
from tests.support.shapes import QWEN_8B

CODINGS = ("fp8 by block", "int4 with zero points", "mxfp4")
_MATRICES = 12  # together they are far larger than the L2 cache


def products(backend: Backend, coding: str | None, rows: int) -> Measure:
    """Without a coding the weights are in bfloat16, and cuBLAS multiplies them."""
    shape = QWEN_8B.intermediate_size, QWEN_8B.hidden_size
    matrix = random_quantized(coding, *shape, DTYPE, DEVICE) if coding else None
    copies = (
        matrix._replace(codes=matrix.codes.clone()) if matrix else card.noise(*shape)
        for _ in range(_MATRICES)
    )
    weights = list(map(backend.pack_matrix, copies))
    x = card.noise(rows, QWEN_8B.hidden_size)
    return card.speed(_MATRICES, card.replayed(lambda: [backend.linear(x, each) for each in weights]), 3)
