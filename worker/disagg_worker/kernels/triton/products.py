"""The products that cuBLAS cannot do: with the chosen experts of a stack, and with quantised weights.

A grouped product has a program for every tile that there could be. Each finds its expert from the counts, or
finds that it has none. Codes are unpacked to the activations' type, a tile at a time.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.kernels.interface import Routes, Weight
from disagg_worker.kernels.quantized import Code
from disagg_worker.kernels.triton.launch import Launch
from disagg_worker.kernels.triton.small_floats import as_bytes, from_float4, from_float8, widened
from disagg_worker.kernels.triton.tiles import ProductTiles, dense_product_tiles, product_tiles

_PLAIN = tl.constexpr(-1)
_FLOAT4 = tl.constexpr(Code.FLOAT4.value)
_FLOAT8 = tl.constexpr(Code.FLOAT8.value)


@triton.jit
def _own_places(
    starts: tl.tensor, HELD: tl.constexpr, HELD_TILE: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's expert, its first place, and the end of that expert's places."""
    tile = tl.program_id(1)
    experts = tl.arange(0, HELD_TILE)
    counts = tl.load(starts + experts + 1, experts < HELD, 0) - tl.load(starts + experts, experts < HELD, 0)
    tiles = tl.cdiv(counts, ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    first = (
        tl.load(starts + expert, expert < HELD, 0) + (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * ROWS
    )
    return expert.to(tl.int64), first, tl.load(starts + expert + 1, expert < HELD, 0)


@triton.jit
def _values(
    rows: tl.tensor,
    done: tl.tensor,
    ROW_BYTES: tl.constexpr,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns [columns, depth] values of codes."""
    width: tl.constexpr = DEPTH * BITS // 8
    offsets = tl.multiple_of(done * BITS // 8, width) + tl.arange(0, width)[None, :]
    codes = (
        tl.load(rows + offsets) if ROW_BYTES % width == 0 else tl.load(rows + offsets, offsets < ROW_BYTES, 0)
    )
    if BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    if CODE == _FLOAT4:
        codes = from_float4(codes)
    if CODE == _FLOAT8:
        codes = from_float8(codes)
    return codes.to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _product(
    x: tl.tensor,
    out: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    order: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tensor,
    count: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TERMS: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    HELD: tl.constexpr = 0,
    HELD_TILE: tl.constexpr = 1,
    CODE: tl.constexpr = _PLAIN,
    BITS: tl.constexpr = 0,
    MIDPOINT: tl.constexpr = 0,
    GROUP: tl.constexpr = 1,
    RUN: tl.constexpr = 1,
) -> None:
    """An array that the product does not have is None. Each RUN of a tile's TERMS lies within one group."""
    if HELD:
        expert, first, end = _own_places(starts, HELD, HELD_TILE, ROWS)
    else:
        expert, first, end = tl.zeros((), tl.int64), tl.program_id(1) * ROWS, count
    if first < end:
        groups: tl.constexpr = (TERMS + GROUP - 1) // GROUP
        places = first + tl.arange(0, ROWS)
        columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        # The lines past either edge repeat the last one, so that the loop needs no mask for them.
        rows = tl.minimum(places, end - 1)
        if tokens is not None:
            rows = tl.load(tokens + rows)
        left = x + rows.to(tl.int64)[:, None] * INPUTS
        outputs = expert * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)
        right = matrices + outputs[:, None] * STRIDE
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for done in range(0, TERMS, DEPTH):
            depths = done + tl.arange(0, DEPTH)[None, :]
            inside = tl.arange(0, DEPTH)[None, :] < (DEPTH if TERMS % DEPTH == 0 else TERMS - done)
            if CODE == _PLAIN:
                terms = tl.load(right + depths, inside, 0)
            else:
                runs = _values(right, done, STRIDE, CODE, BITS, DEPTH).reshape(COLUMNS, DEPTH // RUN, RUN)
                group = tl.minimum((done + tl.arange(0, DEPTH // RUN) * RUN) // GROUP, groups - 1)
                own = outputs[:, None] * groups + group[None, :]
                runs -= MIDPOINT if zeros is None else tl.load(zeros + own).to(tl.float32)[:, :, None]
                if groups > 1:
                    runs *= widened(tl.load(scales + own), tl.float32)[:, :, None]
                terms = runs.to(x.dtype.element_ty).reshape(COLUMNS, DEPTH)
            if order is not None:
                depths = tl.load(order + expert * TERMS + depths, inside, 0)
            acc = tl.dot(tl.load(left + depths, inside, 0), tl.trans(terms), acc, input_precision="ieee")
        if CODE != _PLAIN and groups == 1:
            acc *= widened(tl.load(scales + outputs), tl.float32)[None, :]
        if factors is not None:
            acc *= tl.load(factors + outputs)[None, :]
        if biases is not None:
            acc += tl.load(biases + outputs).to(tl.float32)[None, :]
        at = places.to(tl.int64)[:, None] * OUTPUTS + columns[None, :]
        tl.store(
            out + at, acc.to(out.dtype.element_ty), (places < end)[:, None] & (columns < OUTPUTS)[None, :]
        )


def product(x: Tensor, weight: Weight, out: Tensor) -> Launch:
    """If the weight has an order, the columns of `x` are in it already."""
    tiles = dense_product_tiles(x.itemsize, len(x))
    args = (x, out, *_arrays(weight), None, None, None, len(x))
    grid = (triton.cdiv(weight.outputs, tiles.columns), triton.cdiv(len(x), tiles.rows))
    return Launch(_product, grid, args, _options(x, weight, tiles, x.shape[1]))


def grouped_product(x: Tensor, weight: Weight, out: Tensor, routes: Routes, by_token: bool) -> Launch:
    held = len(weight.data)
    tiles = product_tiles(x.itemsize, len(out) // routes.experts)
    order = weight.scaling.order if weight.scaling else None
    args = (x, out, *_arrays(weight), order, routes.tokens if by_token else None, routes.starts, 0)
    options = _options(x, weight, tiles, weight.inputs if order is None else order.shape[-1])
    grid = (triton.cdiv(weight.outputs, tiles.columns), min(len(out), held + len(out) // tiles.rows))
    return Launch(_product, grid, args, options | {"HELD": held, "HELD_TILE": triton.next_power_of_2(held)})


def _arrays(weight: Weight) -> tuple[Tensor | None, ...]:
    if not (scaling := weight.scaling):
        return weight.data, weight.bias, None, None, None
    return weight.data, weight.bias, as_bytes(scaling.scales), scaling.zeros, scaling.factors


def _options(x: Tensor, weight: Weight, tiles: ProductTiles, terms: int) -> dict[str, Any]:
    options = {
        "OUTPUTS": weight.outputs,
        "INPUTS": x.shape[1],
        "TERMS": terms,
        "STRIDE": weight.data.shape[-1],
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "DEPTH": tiles.depth,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }
    if not (scaling := weight.scaling):
        return options
    return options | {
        "CODE": scaling.code.value,
        "BITS": scaling.code.bits,
        "MIDPOINT": scaling.code.midpoint,
        "GROUP": scaling.group_size,
        "RUN": math.gcd(scaling.group_size, tiles.depth),
    }
