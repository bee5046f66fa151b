"""Paged, grouped-query attention. One flash-style kernel serves decodes, drafts and prompts.

A program takes one KV head and one piece of `partition.py`'s lists. Its tile has a line for each query head
of each of the piece's tokens, so all of them share one read of the keys.

A latent key is wider than its value by its rotated part. That REST has a product of its own, so that both
tiles are powers of two.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.kernels.interface import AttentionSpec, Batch
from disagg_worker.kernels.triton.launch import Launch
from disagg_worker.kernels.triton.partition import Merges, Pass, Pieces, WorkList
from disagg_worker.kernels.triton.small_floats import as_bytes, widened

_PIECE_FIELDS = tl.constexpr(len(Pieces._fields))
_MERGE_FIELDS = tl.constexpr(len(Merges._fields))
_MERGES = tl.constexpr(WorkList.MERGES.value)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST_PEAK = tl.constexpr(-1e30)  # is finite, because a window may hide the whole first tile from a query
_WIDE_FLOAT8_KEYS = 32  # widening a longer tile beside a prompt's queries would spill registers
_MERGING_PROGRAMS = 16  # on each multiprocessor


class Partials(NamedTuple):
    """The results of the pieces of split tiles, in float32."""

    outputs: Tensor
    """Its shape is [partial results, heads, head size]."""
    log_totals: Tensor
    """These are the logarithms of their softmax denominators, which weigh them in the merge."""


@triton.jit
def _attend(
    q: tl.tensor,
    q_rest: tl.tensor,
    acc: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    last: tl.tensor,
    key_scale: float | None,
    SCALE: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    REST: tl.constexpr,
    WINDOW: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds the keys from `begin` to `end` into a running softmax, in base 2.

    If RAGGED, the range may end within a tile, and each query sees its window of keys up to its `last`.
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
        starts = cache + (blocks.to(tl.int64) * BLOCK_STRIDE + places % BLOCK * (SIZE + REST))[:, None]
        at = starts + columns
        keys = widened(tl.load(at, inside, 0), q.dtype)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if REST:
            rest = tl.arange(0, q_rest.shape[1])[None, :]
            rest_of_keys = tl.load(starts + SIZE + rest, (places < end)[:, None] & (rest < REST), 0)
            scores = tl.dot(q_rest, tl.trans(widened(rest_of_keys, q.dtype)), scores, input_precision="ieee")
        scores *= SCALE if key_scale is None else SCALE * key_scale
        if RAGGED:
            visible = places[None, :] <= last
            if WINDOW:
                visible &= (places[None, :] > last - WINDOW) & (places[None, :] < end)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        values = keys if REST else widened(tl.load(at + BLOCK * SIZE, inside, 0), q.dtype)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return acc, peak, total


@triton.jit(do_not_specialize=["table_stride"])
def _attention(
    query: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    work: tl.tensor,
    sinks: tl.tensor,
    table_stride: int,
    key_scale: float | None,
    value_scale: float | None,
    LIST: tl.constexpr,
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
    REST: tl.constexpr,
    REST_TILE: tl.constexpr,
    WINDOW: tl.constexpr,
    SINKS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    cache += kv_head * HEAD_STRIDE
    pieces = work + tl.load(work + 2 * LIST)
    for index in range(tl.program_id(1), tl.load(work + 2 * LIST + 1), tl.num_programs(1)):
        piece = pieces + index * _PIECE_FIELDS
        first_token = tl.load(piece).to(tl.int64)
        tokens = tl.load(piece + 1)
        table = tables + tl.load(piece + 2) * table_stride
        position = tl.load(piece + 3)
        first_key = tl.load(piece + 4)
        end_key = tl.load(piece + 5)

        lines = tl.arange(0, QUERIES)
        columns = tl.arange(0, SIZE_TILE)[None, :]
        token = lines // GROUP
        vectors = token * HEADS + kv_head * GROUP + lines % GROUP
        numbers = vectors[:, None] * SIZE + columns
        inside = (token < tokens)[:, None] & (columns < SIZE)
        queries = query + first_token * HEADS * (SIZE + REST)
        offsets = vectors[:, None] * (SIZE + REST)
        q = tl.load(queries + (offsets + columns), inside, 0)
        q_rest = q
        if REST:
            rest = tl.arange(0, REST_TILE)[None, :]
            q_rest = tl.load(queries + offsets + SIZE + rest, (token < tokens)[:, None] & (rest < REST), 0)
        acc = tl.zeros((QUERIES, SIZE_TILE), tl.float32)
        peak = tl.full((QUERIES,), _LOWEST_PEAK, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        if SINKS:  # only a tile's last piece counts them
            peak = tl.where(end_key > position, tl.load(sinks + vectors % HEADS) * _LOG2_E, peak)
            total += (end_key > position).to(tl.float32)
        last = position + token[:, None]
        if WIDE and not WINDOW:  # it is bound by arithmetic, so keys that all its tokens see get no mask
            seen_by_all = tl.minimum(end_key, position // KEYS * KEYS)
            acc, peak, total = _attend(
                q, q_rest, acc, peak, total, cache, table, first_key, seen_by_all, last,
                key_scale, SCALE, SIZE, SIZE_TILE, BLOCK, BLOCK_STRIDE, KEYS, REST, WINDOW, False,
            )  # fmt: skip
            first_key = seen_by_all
        acc, peak, total = _attend(
            q, q_rest, acc, peak, total, cache, table, first_key, end_key, last,
            key_scale, SCALE, SIZE, SIZE_TILE, BLOCK, BLOCK_STRIDE, KEYS, REST, WINDOW, True,
        )  # fmt: skip

        acc /= (total if value_scale is None else total / value_scale)[:, None]
        partial = tl.load(piece + 6)
        if partial < 0:
            tl.store(out + first_token * HEADS * SIZE + numbers, acc.to(out.dtype.element_ty), inside)
        else:
            tl.store(partials + partial * HEADS * SIZE + numbers, acc, inside)
            tl.store(log_totals + partial * HEADS + vectors, peak + tl.log2(total), token < tokens)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    columns = tl.arange(0, SIZE_TILE)
    merges = work + tl.load(work + 2 * _MERGES)
    for index in range(tl.program_id(1), tl.load(work + 2 * _MERGES + 1), tl.num_programs(1)):
        merge = merges + index * _MERGE_FIELDS
        token = tl.load(merge).to(tl.int64)
        first_partial = tl.load(merge + 1)
        stride = tl.load(merge + 2)
        count = tl.load(merge + 3)
        acc = tl.zeros((SIZE_TILE,), tl.float32)
        peak = tl.full((), float("-inf"), tl.float32)
        total = tl.zeros((), tl.float32)
        for first in range(0, count, PARTS):
            parts = first + tl.arange(0, PARTS)
            vectors = (first_partial + parts * stride) * HEADS + head
            logs = tl.load(log_totals + vectors, parts < count, float("-inf"))
            inside = (parts < count)[:, None] & (columns < SIZE)[None, :]
            values = tl.load(partials + vectors[:, None] * SIZE + columns[None, :], inside, 0)
            new_peak = tl.maximum(peak, tl.max(logs))
            weights = tl.exp2(logs - new_peak)
            decay = tl.exp2(peak - new_peak)
            acc = acc * decay + tl.sum(values * weights[:, None], 0)
            total = total * decay + tl.sum(weights)
            peak = new_peak
        merged = (acc / total).to(out.dtype.element_ty)
        tl.store(out + (token * HEADS + head) * SIZE + columns, merged, columns < SIZE)


def attend(
    query: Tensor,
    out: Tensor,
    partials: Partials,
    cache: Tensor,
    batch: Batch,
    part: Pass,
    spec: AttentionSpec,
) -> Launch:
    """`cache` is one layer's."""
    tokens, heads, size = out.shape
    rest = query.shape[2] - size
    sinks = partials.log_totals if spec.sinks is None else spec.sinks
    is_float8 = cache.itemsize == 1
    scales = spec.kv_scales if is_float8 else (None, None)
    is_wide = part.work_list is WorkList.WIDE
    args = (
        query,
        out,
        *partials,
        as_bytes(cache),
        batch.tables,
        batch.work,
        sinks,
        batch.tables.stride(0),
        *scales,
    )
    options = {
        "LIST": part.work_list.value,
        "SCALE": math.log2(math.e) * spec.scale,
        "HEADS": heads,
        "GROUP": heads // part.kv_heads,
        "SIZE": size,
        "SIZE_TILE": max(16, triton.next_power_of_2(size)),
        "BLOCK": cache.shape[3],
        "BLOCK_STRIDE": cache.stride(0),
        "HEAD_STRIDE": 0 if spec.latent else cache.stride(1),
        "QUERIES": part.tiles.queries,
        "KEYS": min(part.tiles.keys, _WIDE_FLOAT8_KEYS) if is_float8 and is_wide else part.tiles.keys,
        "REST": rest,
        "REST_TILE": max(16, triton.next_power_of_2(rest)),
        "WINDOW": spec.window or 0,
        "SINKS": spec.sinks is not None,
        "WIDE": is_wide,
        "num_warps": part.tiles.warps,
        "num_stages": part.tiles.stages,
    }
    return Launch(_attention, (part.kv_heads, part.programs(tokens)), args, options)


def merge(partials: Partials, out: Tensor, batch: Batch, processors: int) -> Launch:
    tokens, heads, size = out.shape
    grid = (heads, min(tokens, triton.cdiv(_MERGING_PROGRAMS * processors, heads)))
    options = {"HEADS": heads, "SIZE": size, "SIZE_TILE": triton.next_power_of_2(size), "PARTS": 32}
    return Launch(_merge, grid, (*partials, out, batch.work), options)
