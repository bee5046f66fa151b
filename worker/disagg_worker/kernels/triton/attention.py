"""Paged, grouped-query attention: flash-style prefill, and decode split along the sequence."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.kernels.interface import Batch
from disagg_worker.kernels.triton.launch import Launch

MAX_SPLITS = 32


@triton.jit
def _attend(
    q: tl.tensor,
    acc: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    last: tl.tensor,
    SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds the keys from `begin` to `end` into a running softmax, in base 2.

    If RAGGED, the range may end within a tile, and each query sees the keys up to its `last`, which
    must not lie before the first key that it was ever given.
    """
    columns = tl.arange(0, SIZE_TILE)[None, :]
    for first in range(begin, end, KEYS):
        places = first + tl.arange(0, KEYS)
        if RAGGED:
            blocks = tl.load(table + places // BLOCK, places < end, 0)
            inside = (places < end)[:, None] & (columns < SIZE)
        else:
            blocks = tl.load(table + places // BLOCK)
            inside = columns < SIZE
        keys = cache + (blocks.to(tl.int64) * BLOCK_STRIDE + places % BLOCK * SIZE)[:, None] + columns
        scores = tl.dot(q, tl.trans(tl.load(keys, inside, 0)), input_precision="ieee") * SCALE
        if RAGGED:
            scores = tl.where(places[None, :] <= last, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        values = tl.load(keys + BLOCK * SIZE, inside, 0)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return acc, peak, total


@triton.jit(do_not_specialize=["first_row", "table_stride"])
def _prefill(
    query: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    first_row: int,
    table_stride: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # The last tiles have the most keys, so they start first.
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    row = first_row + tl.program_id(2)
    start = tl.load(starts + row)
    count = tl.load(starts + row + 1) - start
    if tile * QUERIES < count:
        length = tl.load(lengths + row)
        queries, columns = tile * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, SIZE_TILE)[None, :]
        at = ((start + queries).to(tl.int64) * HEADS + head) * SIZE + columns
        inside = (queries < count) & (columns < SIZE)
        q = tl.load(query + at, inside, 0)
        acc = tl.zeros((QUERIES, SIZE_TILE), tl.float32)
        peak = tl.full((QUERIES,), float("-inf"), tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        cache += head // GROUP * HEAD_STRIDE
        table = tables + tl.load(slots + row) * table_stride
        last = length - count + queries
        position = length - count + tile * QUERIES
        seen_by_all, end = position // KEYS * KEYS, tl.minimum(length, position + QUERIES)
        acc, peak, total = _attend(
            q, acc, peak, total, cache, table, 0, seen_by_all, last,
            SCALE, SIZE, SIZE_TILE, BLOCK, BLOCK_STRIDE, KEYS, False,
        )  # fmt: skip
        acc, peak, total = _attend(
            q, acc, peak, total, cache, table, seen_by_all, end, last,
            SCALE, SIZE, SIZE_TILE, BLOCK, BLOCK_STRIDE, KEYS, True,
        )  # fmt: skip
        tl.store(out + at, (acc / total[:, None]).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["table_stride"])
def _decode(
    query: tl.tensor,
    partial: tl.tensor,
    log_totals: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    table_stride: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The query heads of one KV head, against one split of one row. The grid does not depend on lengths."""
    row, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length = tl.load(lengths + row)
    span = tl.cdiv(tl.cdiv(length, splits), KEYS) * KEYS
    end = tl.minimum(length, (split + 1) * span)
    members, columns = tl.arange(0, QUERIES), tl.arange(0, SIZE_TILE)[None, :]
    heads = row * HEADS + kv_head * GROUP + members
    inside = (members < GROUP)[:, None] & (columns < SIZE)
    q = tl.load(query + heads[:, None] * SIZE + columns, inside, 0)
    acc = tl.zeros((QUERIES, SIZE_TILE), tl.float32)
    peak = tl.full((QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    table = tables + tl.load(slots + row) * table_stride
    acc, peak, total = _attend(
        q, acc, peak, total, cache + kv_head * HEAD_STRIDE, table,
        split * span, end, end - 1, SCALE, SIZE, SIZE_TILE, BLOCK, BLOCK_STRIDE, KEYS, True,
    )  # fmt: skip
    # A split with no keys keeps a peak of minus infinity, which gives it no weight in the merge.
    total = tl.where(total == 0, 1.0, total)
    at = heads * splits + split
    tl.store(partial + at[:, None] * SIZE + columns, acc / total[:, None], inside)
    tl.store(log_totals + at, peak + tl.log2(total), members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    splits: int,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    parts, columns = tl.arange(0, SPLIT_TILE), tl.arange(0, SIZE_TILE)
    at = head * splits + parts
    logs = tl.load(log_totals + at, parts < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (parts < splits)[:, None] & (columns < SIZE)[None, :]
    values = tl.load(partial + at[:, None] * SIZE + columns[None, :], inside, 0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * SIZE + columns, merged.to(out.dtype.element_ty), columns < SIZE)


# By the bytes of a number and a head's padded size: queries and keys in a tile, warps, and pipeline stages.
# float32 products run without tensor cores, where large tiles spill.
_PREFILL_TILES = {
    2: {64: (128, 64, 8, 3), 128: (128, 64, 8, 3), 256: (64, 32, 8, 2)},
    4: {64: (32, 32, 8, 2), 128: (16, 32, 8, 2), 256: (16, 16, 8, 1)},
}
_DECODE_TILES = {
    2: {64: (64, 4, 3), 128: (64, 4, 3), 256: (32, 4, 2)},
    4: {64: (64, 4, 3), 128: (32, 8, 2), 256: (16, 4, 2)},
}


def prefill(query: Tensor, out: Tensor, cache: Tensor, batch: Batch) -> Launch:
    """For the rows after the decodes. `cache` is one layer's."""
    shape = _shape(query, cache)
    queries, keys, warps, stages = _PREFILL_TILES[query.itemsize][max(64, shape["SIZE_TILE"])]
    grid = (query.shape[1], triton.cdiv(batch.longest, queries), len(batch.slots) - batch.decodes)
    args = (
        query,
        out,
        cache,
        batch.tables,
        batch.slots,
        batch.lengths,
        batch.starts,
        batch.decodes,
        batch.tables.stride(0),
    )
    tiles = {"QUERIES": queries, "KEYS": keys, "num_warps": warps, "num_stages": stages}
    return Launch(_prefill, grid, args, shape | tiles)


def decode(query: Tensor, partial: Tensor, log_totals: Tensor, cache: Tensor, batch: Batch) -> Launch:
    """Fills `partial`, which is [rows, heads, splits, head size], and its `log_totals`."""
    shape = _shape(query, cache)
    keys, warps, stages = _DECODE_TILES[query.itemsize][max(64, shape["SIZE_TILE"])]
    queries = max(16, triton.next_power_of_2(shape["GROUP"]))  # the least that `tl.dot` takes
    grid = (batch.decodes, cache.shape[1], partial.shape[2])
    args = (
        query,
        partial,
        log_totals,
        cache,
        batch.tables,
        batch.slots,
        batch.lengths,
        batch.tables.stride(0),
    )
    tiles = {"QUERIES": queries, "KEYS": keys, "num_warps": warps, "num_stages": stages}
    return Launch(_decode, grid, args, shape | tiles)


def merge(partial: Tensor, log_totals: Tensor, out: Tensor) -> Launch:
    rows, heads, splits, size = partial.shape
    options = {"SIZE": size, "SIZE_TILE": triton.next_power_of_2(size), "SPLIT_TILE": MAX_SPLITS}
    return Launch(_merge, (rows * heads,), (partial, log_totals, out, splits), options)


def _shape(query: Tensor, cache: Tensor) -> dict[str, Any]:
    _, heads, size = query.shape
    return {
        "SCALE": math.log2(math.e) / math.sqrt(size),
        "HEADS": heads,
        "GROUP": heads // cache.shape[1],
        "SIZE": size,
        "SIZE_TILE": max(16, triton.next_power_of_2(size)),
        "BLOCK": cache.shape[3],
        "BLOCK_STRIDE": cache.stride(0),
        "HEAD_STRIDE": cache.stride(1),
    }
