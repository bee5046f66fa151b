"""The kernels' tile sizes. They come from the compiler's output, and `make gpu-check` tries others."""

import math
from typing import NamedTuple

from disagg_worker.kernels.interface import AttentionShape


class AttentionTiles(NamedTuple):
    queries: int
    """A tile has this many lines, each one query head of one token."""
    keys: int
    warps: int
    stages: int
    """A key's address comes from the block table, so it takes five stages to load into two buffers."""
    programs: int
    """Long rows are split until a multiprocessor has about this many programs, twice what fits it."""
    least_keys: int
    """No row is split into runs of fewer keys, since each costs a partial result."""


class AttentionTiling(NamedTuple):
    decode: AttentionTiles
    """This is for a step in which every row has one token."""
    narrow: AttentionTiles
    """In any other step, this is for the rows that fit one such tile: decodes and their drafts."""
    wide: AttentionTiles
    """This is for prompts."""


class SamplerTiles(NamedTuple):
    tokens: int = 2048
    warps: int = 8
    bits: int = 3
    """Each pass over a row finds this many bits of a threshold."""


class ProductTiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the bytes of a number and a head's padded size. float32 products run without tensor cores, where large
# tiles spill.
_NARROW = {
    2: {64: (32, 64, 4, 5), 128: (32, 64, 4, 5), 256: (32, 32, 4, 5), 512: (16, 16, 4, 5)},
    4: {64: (16, 32, 4, 3), 128: (16, 16, 8, 2), 256: (16, 16, 4, 2), 512: (16, 16, 8, 1)},
}
_WIDE = {
    2: {64: (128, 64, 8, 5), 128: (128, 64, 8, 5), 256: (64, 32, 8, 2), 512: (32, 16, 8, 2)},
    4: {64: (32, 32, 8, 3), 128: (16, 16, 8, 2), 256: (16, 16, 4, 2), 512: (16, 16, 8, 1)},
}
_LEAST_LINES = 16  # that `tl.dot` takes


def as_launched(shape: AttentionShape) -> AttentionShape:
    """All heads share a latent, but a program has registers for few. Each such set acts as a KV head."""
    if not shape.latent:
        return shape
    return shape._replace(kv_heads=shape.heads // math.gcd(shape.heads, _LEAST_LINES))


def attention_tiling(shape: AttentionShape) -> AttentionTiling:
    size = max(64, _power_of_2(shape.latent or shape.head_size))
    narrow = AttentionTiles(*_NARROW[shape.dtype.itemsize][size], programs=6, least_keys=256)
    wide = AttentionTiles(*_WIDE[shape.dtype.itemsize][size], programs=2, least_keys=1024)
    kinds = narrow._replace(queries=_LEAST_LINES), narrow, wide
    one_token = _power_of_2(shape.group)
    return AttentionTiling(*(tiles._replace(queries=max(tiles.queries, one_token)) for tiles in kinds))


def product_tiles(number_bytes: int, rows_per_expert: int) -> ProductTiles:
    """There are two sizes, so a warm-up's shortest and longest steps compile all that any step needs."""
    if number_bytes == 4:
        return ProductTiles(rows=16, columns=32, depth=32, warps=4, stages=2)
    if rows_per_expert <= 32:  # the time goes to reading the weights
        return ProductTiles(rows=16, columns=64, depth=128, warps=4, stages=4)
    return ProductTiles(rows=128, columns=128, depth=64, warps=8, stages=3)


def dense_product_tiles(number_bytes: int, rows: int) -> ProductTiles:
    """Few rows get narrow tiles, so that a matrix has enough of them for every multiprocessor."""
    if number_bytes == 4 or rows > 256:
        return product_tiles(number_bytes, rows)
    return ProductTiles(rows=16 if rows <= 16 else 64, columns=32, depth=128, warps=4, stages=4)


def _power_of_2(least: int) -> int:
    return 1 << (least - 1).bit_length()
