"""Norms, activations and gates: one pass over memory each, rounding where transformers rounds."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.kernels.interface import Activation, WideNorm
from disagg_worker.kernels.triton.launch import Launch

_TILE = tl.constexpr(1024)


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
def _wide_norm(
    qkv: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    RANKS: tl.constexpr,
    TILE: tl.constexpr,
    MEASURES: tl.constexpr,
) -> None:
    """Writes the sums of squares if it MEASURES, and otherwise norms by them."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    inside = columns < QUERIES + KEYS
    is_query = columns < QUERIES
    x = tl.load(qkv + row * WIDTH + columns, inside, 0).to(tl.float32)
    if MEASURES:
        tl.store(sums + 2 * row, tl.sum(tl.where(is_query, x * x, 0.0)))
        tl.store(sums + 2 * row + 1, tl.sum(tl.where(is_query, 0.0, x * x)))
    else:
        query_scale = tl.rsqrt(tl.load(sums + 2 * row) / (QUERIES * RANKS) + eps)
        key_scale = tl.rsqrt(tl.load(sums + 2 * row + 1) / (KEYS * RANKS) + eps)
        x *= tl.where(is_query, query_scale, key_scale) * tl.load(weight + columns, inside, 0).to(tl.float32)
        tl.store(qkv + row * WIDTH + columns, x.to(qkv.dtype.element_ty), inside)


@triton.jit
def _own_numbers(WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's row, its columns, and which of those there are."""
    columns = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    return tl.program_id(0).to(tl.int64), columns, columns < WIDTH


@triton.jit
def _activate(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row, columns, inside = _own_numbers(WIDTH)
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside, 0).to(tl.float32)
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + OFFSET
    opening = tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate))
    tl.store(out + row * WIDTH + columns, (gate * opening * up).to(out.dtype.element_ty), inside)


@triton.jit
def _gate(
    x: tl.tensor, gates: tl.tensor, WIDTH: tl.constexpr, BY_ROW: tl.constexpr, SILU: tl.constexpr
) -> None:
    row, columns, inside = _own_numbers(WIDTH)
    at = row * WIDTH + columns
    gate = (tl.load(gates + row) if BY_ROW else tl.load(gates + at, inside, 0)).to(tl.float32)
    opening = tl.sigmoid(gate) * (gate if SILU else 1.0)
    tl.store(x + at, (tl.load(x + at, inside, 0).to(tl.float32) * opening).to(x.dtype.element_ty), inside)


@triton.jit
def _soft_cap(x: tl.tensor, WIDTH: tl.constexpr, CAP: tl.constexpr) -> None:
    row, columns, inside = _own_numbers(WIDTH)
    at = x + row * WIDTH + columns
    tanh = 2 * tl.sigmoid(tl.load(at, inside, 0).to(tl.float32) * (2 / CAP)) - 1
    tl.store(at, (CAP * tanh).to(x.dtype.element_ty), inside)


def rms_norm(x: Tensor, update: Tensor | None, weight: Tensor, out: Tensor, eps: float) -> Launch:
    rows, width = x.shape
    options = {"WIDTH": width, "UPDATE": update is not None} | _whole_row(width)
    return Launch(_rms_norm, (rows,), (x, x if update is None else update, weight, out, eps), options)


def wide_norm(qkv: Tensor, sums: Tensor, norm: WideNorm, *, measures: bool) -> Launch:
    rows, width = qkv.shape
    options = {"WIDTH": width, "QUERIES": norm.queries, "KEYS": norm.keys, "RANKS": norm.ranks}
    options |= {"MEASURES": measures} | _whole_row(len(norm.weight))
    return Launch(_wide_norm, (rows,), (qkv, sums, norm.weight, norm.eps), options)


def activate(gate_up: Tensor, out: Tensor, activation: Activation) -> Launch:
    constants = {name.upper(): float(value) for name, value in vars(activation).items()}
    return _over(out, _activate, (gate_up, out), constants)


def gate(x: Tensor, gates: Tensor, silu: bool) -> Launch:
    return _over(x, _gate, (x, gates), {"BY_ROW": gates.shape[1] == 1, "SILU": silu})


def soft_cap(x: Tensor, cap: float) -> Launch:
    return _over(x, _soft_cap, (x,), {"CAP": float(cap)})


def _whole_row(width: int) -> dict[str, int]:
    tile = triton.next_power_of_2(width)
    return {"TILE": tile, "num_warps": min(16, max(1, tile // 512))}


def _over(numbers: Tensor, kernel: Any, args: tuple[Tensor, ...], constants: dict[str, Any]) -> Launch:
    rows, width = numbers.shape
    return Launch(kernel, (rows, triton.cdiv(width, _TILE.value)), args, {"WIDTH": width} | constants)
