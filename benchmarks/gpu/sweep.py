"""Other tiles than those in `kernels/triton/tiles.py`, one change at a time. A ratio above 1 is a gain."""

import functools
from collections.abc import Callable

from benchmarks.gpu import card
from benchmarks.gpu.card import Measure, Rows
from benchmarks.gpu.kernels import DECODES, PROMPT, SHAPE, FullCache, sampling
from benchmarks.pairs import compare
from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.kernels.triton.tiles import SamplerTiles, attention_tiling

SPLITS = [{"programs": 3}, {"programs": 4}, {"programs": 12}]
DECODE = [*SPLITS, {"keys": 32}, {"keys": 128}, {"stages": 3}, {"stages": 7}, {"warps": 8}]
NARROW = [{"programs": 4}, {"keys": 32}, {"warps": 8}]
WIDE = [{"stages": 3}, {"keys": 32}, {"keys": 128, "stages": 3}, {"queries": 64, "warps": 4, "stages": 3}]
SAMPLER = [
    {"warps": 16},
    {"tokens": 4096, "warps": 16},
    {"tokens": 4096, "warps": 16, "bits": 2},
    {"bits": 2},
]


def rows() -> Rows:
    cache = FullCache()
    for name, kind, changes in (
        ("256 uneven", "decode", DECODE),
        ("1 x 32,768", "decode", DECODE),
        ("64 x 4,096", "decode", SPLITS),
        ("256 uneven, with 4 drafts each", "narrow", NARROW),
    ):
        measure = functools.partial(cache.bandwidth, rows=DECODES[name])
        for change in changes:
            yield _row(f"decode attention, {name}", "GB/s", measure, change, _attention(kind, change))
    measure = functools.partial(cache.arithmetic, rows=[(0, PROMPT)])
    for change in WIDE:
        yield _row("prefill attention", "TFLOP/s", measure, change, _attention("wide", change))
    for change in SAMPLER:
        changed = TritonBackend(card.processors(), sampler_tiles=SamplerTiles(**change))
        yield _row("sampling 256", "steps/s", functools.partial(sampling, rows=256), change, changed)


def _attention(kind: str, change: dict[str, int]) -> TritonBackend:
    tiling = attention_tiling(SHAPE)
    changed = tiling._replace(**{kind: getattr(tiling, kind)._replace(**change)})
    return TritonBackend(card.processors(), tiling=lambda shape: changed)


def _row(
    name: str, unit: str, measure: Callable[[TritonBackend], Measure], change: dict, changed: TritonBackend
):
    def run(work: str) -> None:
        compare(work, unit, measure(changed), "today's tiles", measure(TritonBackend(card.processors())))

    return f"{name}, with {', '.join(f'{key} {value}' for key, value in change.items())}", run
