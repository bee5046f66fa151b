"""The gated delta rule and the convolution before it. `DeltaShape` has the layout.

Both kernels take their rows from `partition.py`'s RowList, so their grids depend only on the number of
tokens. The scan keeps some columns of one value head's memory in registers, and goes a token at a time.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.kernels.interface import Batch, DeltaRule
from disagg_worker.kernels.reference.delta_rule import UNIT_EPS
from disagg_worker.kernels.triton.launch import Launch
from disagg_worker.kernels.triton.partition import RowList

_ROW_FIELDS = tl.constexpr(RowList.FIELDS)
_UNIT_EPS = tl.constexpr(UNIT_EPS)
_MOST_ROW_PROGRAMS = 64  # with more rows, each takes several
_TOKENS = tl.constexpr(16)  # that are convolved at once
_COLUMNS = tl.constexpr(32)


@triton.jit
def _row(
    work: tl.tensor, index: tl.tensor, tables: tl.tensor, states: tl.tensor, BLOCK_STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns a row's first token, its count, whether it has a past, and the states to read and to write."""
    row = work + 1 + index * _ROW_FIELDS
    table = tables + 2 * tl.load(row + 2)
    source = states + tl.load(table).to(tl.int64) * BLOCK_STRIDE
    target = states + tl.load(table + 1).to(tl.int64) * BLOCK_STRIDE
    return tl.load(row).to(tl.int64), tl.load(row + 1), tl.load(row + 3) > 0, source, target


@triton.jit
def _inputs_at(
    tokens: tl.tensor,
    inside: tl.tensor,
    x: tl.tensor,
    history: tl.tensor,
    has_past: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """A token before the row's first comes from its state."""
    new = tl.load(x + tokens * WIDTH, inside & (tokens >= 0), 0).to(tl.float32)
    return new + tl.load(history + (TAPS - 1 + tokens) * CHANNELS, inside & (tokens < 0) & has_past, 0)


@triton.jit
def _convolve(
    x: tl.tensor,
    mixed: tl.tensor,
    filters: tl.tensor,
    states: tl.tensor,
    tables: tl.tensor,
    work: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one part of a key head's channels: its query, its key, or one of its values."""
    width: tl.constexpr = KEY_HEADS * CHANNELS
    key_head = tl.program_id(0) // (2 + GROUP)
    part = tl.program_id(0) % (2 + GROUP)
    columns = tl.arange(0, TILE)[None, :]
    is_channel = (columns < KEY_SIZE) & (part < 2) | (columns < VALUE_SIZE) & (part >= 2)
    channels = tl.minimum(part, 2) * KEY_SIZE + tl.maximum(part - 2, 0) * VALUE_SIZE + columns
    histories = key_head * HEAD_STRIDE + GROUP * KEY_SIZE * VALUE_SIZE + channels
    channels += key_head * CHANNELS
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        first_token, count, has_past, source, target = _row(work, index, tables, states, BLOCK_STRIDE)
        at = first_token * width + channels
        for first in range(0, count, _TOKENS):
            tokens = first + tl.arange(0, _TOKENS)[:, None]
            inside = (tokens < count) & is_channel
            total = tl.zeros((_TOKENS, TILE), tl.float32)
            for tap in tl.static_range(TAPS):
                inputs = _inputs_at(
                    tokens + tap + 1 - TAPS,
                    inside,
                    x + at,
                    source + histories,
                    has_past,
                    width,
                    CHANNELS,
                    TAPS,
                )
                total += inputs * tl.load(filters + tap * width + channels, is_channel, 0)
            total *= tl.sigmoid(total)
            unit = tl.rsqrt(tl.sum(total * total, 1) + _UNIT_EPS)[:, None]
            total *= tl.where(part < 2, unit * tl.where(part == 0, KEY_SIZE**-0.5, 1.0), 1.0)
            tl.store(mixed + at + tokens * width, total.to(mixed.dtype.element_ty), inside)
        kept = tl.arange(0, TAP_TILE)[:, None]
        is_kept = (kept < TAPS - 1) & is_channel
        history = _inputs_at(
            count + kept + 1 - TAPS, is_kept, x + at, source + histories, has_past, width, CHANNELS, TAPS
        )
        tl.debug_barrier()  # the target may be the source
        tl.store(target + histories + kept * CHANNELS, history, is_kept)


@triton.jit
def _scan(
    mixed: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    tables: tl.tensor,
    work: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    heads: tl.constexpr = KEY_HEADS * GROUP
    head = tl.program_id(0)
    lines = tl.arange(0, KEY_TILE)
    columns = tl.program_id(2) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = (lines < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)[None, :]
    numbers = head // GROUP * HEAD_STRIDE + (head % GROUP * KEY_SIZE + lines[:, None]) * VALUE_SIZE + columns
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        first_token, count, has_past, source, target = _row(work, index, tables, states, BLOCK_STRIDE)
        memory = tl.load(source + numbers, inside & has_past, 0)
        for offset in range(count):
            token = first_token + offset
            channels = mixed + (token * KEY_HEADS + head // GROUP) * CHANNELS
            query = tl.load(channels + lines, lines < KEY_SIZE, 0).to(tl.float32)[:, None]
            key = tl.load(channels + KEY_SIZE + lines, lines < KEY_SIZE, 0).to(tl.float32)[:, None]
            values = channels + 2 * KEY_SIZE + head % GROUP * VALUE_SIZE + columns
            value = tl.load(values, columns < VALUE_SIZE, 0).to(tl.float32)
            strength = tl.sigmoid(tl.load(gates + token * 2 * heads + head).to(tl.float32))
            step = tl.load(gates + token * 2 * heads + heads + head).to(tl.float32) + bias
            memory *= tl.exp(-rate * tl.where(step > 20, step, tl.log(1 + tl.exp(step))))
            memory += key * (strength * (value - tl.sum(key * memory, 0)))[None, :]
            read = tl.sum(query * memory, 0).to(out.dtype.element_ty)
            tl.store(out + (token * heads + head) * VALUE_SIZE + columns, read, columns < VALUE_SIZE)
        tl.store(target + numbers, memory, inside)


def convolve(x: Tensor, mixed: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Launch:
    shape = rule.shape
    options = _layout(rule, states) | {
        "TAPS": shape.taps,
        "TAP_TILE": triton.next_power_of_2(shape.taps),
        "TILE": triton.next_power_of_2(max(shape.key_size, shape.value_size)),
    }
    grid = (shape.key_heads * (2 + shape.group), min(len(x), _MOST_ROW_PROGRAMS))
    return Launch(_convolve, grid, (x, mixed, rule.filters, states, batch.tables, batch.work), options)


def scan(mixed: Tensor, gates: Tensor, out: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Launch:
    tokens, heads, value_size = out.shape
    options = _layout(rule, states) | {"KEY_TILE": triton.next_power_of_2(rule.shape.key_size)}
    grid = (heads, min(tokens, _MOST_ROW_PROGRAMS), triton.cdiv(value_size, _COLUMNS.value))
    args = (mixed, gates, out, rule.rates, rule.biases, states, batch.tables, batch.work)
    return Launch(_scan, grid, args, options)


def _layout(rule: DeltaRule, states: Tensor) -> dict[str, Any]:
    shape = rule.shape
    return {
        "KEY_HEADS": shape.key_heads,
        "GROUP": shape.group,
        "KEY_SIZE": shape.key_size,
        "VALUE_SIZE": shape.value_size,
        "CHANNELS": shape.channels,
        "BLOCK_STRIDE": states.stride(0),
        "HEAD_STRIDE": states.stride(1),
    }
