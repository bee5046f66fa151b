"""Add + RMSNorm and SiLU-multiply: one pass over memory each, rounding where transformers rounds."""

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.kernels.triton.launch import Launch


@triton.jit
def _rms_norm(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    UPDATE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    dtype = out.dtype.element_ty
    total = tl.load(x + at, inside, 0).to(tl.float32)
    if UPDATE:
        rounded = (total + tl.load(update + at, inside, 0).to(tl.float32)).to(dtype)
        tl.store(x + at, rounded, inside)
        total = rounded.to(tl.float32)
    normed = (total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps)).to(dtype).to(tl.float32)
    tl.store(out + at, (normed * tl.load(weight + columns, inside, 0).to(tl.float32)).to(dtype), inside)


@triton.jit
def _silu_mul(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside, 0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), inside)


def rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, out: Tensor, eps: float) -> Launch:
    rows, width = x.shape
    tile = triton.next_power_of_2(width)
    warps = min(16, max(1, tile // 512))
    options = {"WIDTH": width, "TILE": tile, "UPDATE": update is not None, "num_warps": warps}
    return Launch(_rms_norm, (rows,), (x, x if update is None else update, weight, out, eps), options)


def silu_mul(gate_up: Tensor, out: Tensor) -> Launch:
    rows, width = out.shape
    options = {"WIDTH": width, "TILE": 1024, "num_warps": 4}
    return Launch(_silu_mul, (rows, triton.cdiv(width, 1024)), (gate_up, out), options)
