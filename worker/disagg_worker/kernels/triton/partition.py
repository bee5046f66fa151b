"""Dividing a step's attention among a GPU's programs, by the lengths of its rows.

A row's tokens are cut into tiles. A tile with more than its share of the step's keys is split into pieces,
each with a run of those keys, and their partial results are merged. So one long row among short ones is
spread over the whole GPU.

The kernels read the pieces from a list on the device, and their grids depend only on the step's number of
tokens. That is why one CUDA graph serves any mix of decodes, drafts and prompts.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from disagg_worker.kernels.interface import AttentionShape, Rows
from disagg_worker.kernels.triton.tiles import AttentionTiles, AttentionTiling
from disagg_worker.plan import Ints

WHOLE = -1
"""This stands for the partial result of a tile that is not split, and so writes its output itself."""


class WorkList(IntEnum):
    """The work begins with two numbers for each of these lists: where it starts, and its length."""

    NARROW = 0
    WIDE = 1
    MERGES = 2


class Pieces(NamedTuple):
    first_token: Ints
    """Where the tile begins among the step's tokens."""
    tokens: Ints
    slot: Ints
    position: Ints
    """Where the tile begins in its sequence."""
    first_key: Ints
    end_key: Ints
    partial: Ints
    """The index of the first token's partial result, which those of the other tokens follow."""


class Merges(NamedTuple):
    """There is one for each token of each split tile."""

    token: Ints
    first_partial: Ints
    stride: Ints
    partials: Ints


class _Tiles(NamedTuple):
    first_token: Ints
    tokens: Ints
    slot: Ints
    position: Ints


class Pass(NamedTuple):
    """One launch of the attention kernel."""

    work_list: WorkList
    tiles: AttentionTiles
    tile_tokens: int
    shares: int
    """The keys of all its tiles are divided into about this many runs."""
    kv_heads: int
    window: int | None

    @property
    def most_partials(self) -> int:
        """A split tile has over one share, so it has fewer than two pieces for each."""
        return 2 * self.shares * self.tile_tokens

    def programs(self, tokens: int) -> int:
        """Returns how many to launch for each KV head. If there are more pieces, they take several."""
        tiles = (
            -(-tokens // self.tile_tokens) if self.work_list is WorkList.WIDE else min(tokens, self.shares)
        )
        return tiles + self.shares


class Partitioner:
    def __init__(self, shape: AttentionShape, tiling: AttentionTiling, processors: int) -> None:
        def make(work_list: WorkList, tiles: AttentionTiles) -> Pass:
            shares = -(-tiles.programs * processors // shape.kv_heads)
            return Pass(work_list, tiles, tiles.queries // shape.group, shares, shape.kv_heads, shape.window)

        self._decode = [make(WorkList.NARROW, tiling.decode)]
        self._mixed = [make(WorkList.NARROW, tiling.narrow), make(WorkList.WIDE, tiling.wide)]

    def passes(self, decode_only: bool) -> list[Pass]:
        return self._decode if decode_only else self._mixed

    def capacity(self, tokens: int) -> int:
        pieces = tokens + sum(each.shares for each in self._decode + self._mixed)
        return 2 * len(WorkList) + pieces * len(Pieces._fields) + tokens * len(Merges._fields)

    def partition(self, rows: Rows) -> NDArray[np.int32]:
        whole = _whole(rows)
        if rows.decode_only:
            narrow, merges = _split(whole, self._decode[0], 0)
            return _end_to_end(narrow, narrow[:0], merges)
        narrow_pass, wide_pass = self._mixed
        is_wide = rows.counts > narrow_pass.tile_tokens
        narrow, narrow_merges = _split(_Tiles(*(each[~is_wide] for each in whole)), narrow_pass, 0)
        prompts = _cut(_Tiles(*(each[is_wide] for each in whole)), wide_pass.tile_tokens)
        wide, wide_merges = _split(prompts, wide_pass, narrow_pass.most_partials)
        return _end_to_end(narrow, wide, np.concatenate([narrow_merges, wide_merges]))


class RowList:
    """A recurrent layer takes whole rows. Its work is their number, and then a line for each."""

    FIELDS = len(_Tiles._fields)

    def capacity(self, tokens: int) -> int:
        return 1 + tokens * self.FIELDS

    def partition(self, rows: Rows) -> NDArray[np.int32]:
        return np.concatenate([[len(rows.slots)], np.array(_whole(rows)).T.ravel()], dtype=np.int32)


def _whole(rows: Rows) -> _Tiles:
    return _Tiles(rows.counts.cumsum() - rows.counts, rows.counts, rows.slots, rows.lengths - rows.counts)


def _cut(rows: _Tiles, size: int) -> _Tiles:
    row, index = _each_of(-(-rows.tokens // size))
    offset = index * size
    tokens = np.minimum(size, rows.tokens[row] - offset)
    return _Tiles(rows.first_token[row] + offset, tokens, rows.slot[row], rows.position[row] + offset)


def _split(tiles: _Tiles, launch: Pass, first_partial: int) -> tuple[Ints, Ints]:
    """Returns a line for each piece, and one for each merge.

    A tile is split only within the keys that its first token sees, into runs that are longer than the tile.
    So no token's part of a piece is empty.
    """
    keys = launch.tiles.keys
    seen = np.minimum(tiles.position + 1, launch.window) if launch.window else tiles.position + 1
    share = max(launch.tiles.least_keys, -(-int(seen.sum()) // launch.shares))
    run = -(-seen // (keys * -(-seen // share))) * keys
    splits = -(-seen // run)
    is_split = splits > 1
    partials = is_split * splits * tiles.tokens
    partial = first_partial + partials.cumsum() - partials

    tile, index = _each_of(splits)
    first_token, tokens, slot, position = (each[tile] for each in tiles)
    first_key = position + 1 - seen[tile] + index * run[tile]
    end_key = np.where(index + 1 == splits[tile], position + tokens, first_key + run[tile])
    own_partial = np.where(is_split[tile], partial[tile] + index * tokens, WHOLE)
    pieces = Pieces(first_token, tokens, slot, position, first_key, end_key, own_partial)
    longest_first = np.argsort(first_key - end_key)

    tile, index = _each_of(is_split * tiles.tokens)
    merges = Merges(tiles.first_token[tile] + index, partial[tile] + index, tiles.tokens[tile], splits[tile])
    return np.array(pieces).T[longest_first], np.array(merges).T


def _each_of(counts: Ints) -> tuple[Ints, Ints]:
    """For owners with so many items each, returns every item's owner, and its index among that owner's."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _end_to_end(*lists: Ints) -> NDArray[np.int32]:
    header, start = list[int](), 2 * len(lists)
    for lines in lists:
        header += start, len(lines)
        start += lines.size
    return np.concatenate([header, *(lines.ravel() for lines in lists)], dtype=np.int32)
