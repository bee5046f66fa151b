"""Sizing finds the smallest layout that meets the targets.

More workers never serve worse, so each search bisects.
"""

import bisect
from collections.abc import Callable
from typing import NamedTuple, Self

from disagg_core.planning.forecast import Forecast, Layout
from disagg_core.spec import Spec

_UNLIMITED = 10**6
# The goal stays this far below what unlimited workers reach, since the last requests cost the most.
_LEAST_MARGIN = 0.005


class Bounds(NamedTuple):
    """These bounds describe the layouts that `spec.autoscale` allows while the deployment is awake."""

    least_workers: int
    most_workers: int
    least_ctx: int

    @classmethod
    def of(cls, spec: Spec) -> Self:
        assert spec.autoscale
        least_ctx = 0 if spec.router.local_prefill_fallback else 1
        least_workers = max(spec.autoscale.min_workers, 1 + least_ctx)
        return cls(least_workers, spec.autoscale.max_workers, least_ctx)

    def nearest(self, layout: Layout) -> Layout:
        """Returns the nearest allowed layout, with the roles' proportion kept as far as possible."""
        layout = Layout(max(layout.ctx, self.least_ctx), max(layout.gen, 1))
        workers = min(max(layout.workers, self.least_workers), self.most_workers)
        ctx = max(self.least_ctx, layout.ctx * workers // layout.workers)
        return Layout(ctx, workers - ctx)


class Sizing:
    def __init__(self, forecast: Forecast, percentile: float, bounds: Bounds) -> None:
        self._forecast = forecast
        self._bounds = bounds
        self._best = forecast.attainment(Layout(_UNLIMITED, _UNLIMITED))
        self._goal = min(percentile / 100, self._best - _LEAST_MARGIN)

    def suffices(self, layout: Layout, factor: float = 1) -> bool:
        return self._forecast.attainment(layout, factor) >= self._goal

    def grown(self, layout: Layout) -> Layout:
        """Adds GENs for streams, and then CTXs for prompts.

        If that exceeds `maxWorkers`, it returns the best of a few ways to split `maxWorkers` between the
        roles.
        """
        most = self._bounds.most_workers
        halfway = (self._goal + self._best) / 2

        def decodes(gen: int) -> bool:
            return self._forecast.attainment(Layout(_UNLIMITED, gen)) >= halfway

        gen = _least(layout.gen, most + 1, decodes)
        ctx = _least(layout.ctx, most + 1, lambda ctx: self.suffices(Layout(ctx, gen)))
        if ctx + gen <= most:
            return Layout(ctx, gen)
        needed = _least(1, most, decodes)
        counts = {layout.gen, most - layout.ctx, needed}
        splits = [self._bounds.nearest(Layout(most - gen, gen)) for gen in sorted(counts)]
        return max(
            splits, key=lambda split: (round(self._forecast.attainment(split), 2), -abs(split.gen - needed))
        )

    def shrunk(self, layout: Layout, factor: float, streams: int) -> Layout:
        """Neither role grows, and the GENs that stay can take over the `streams` that run now."""
        bounds = self._bounds
        for_streams = min(layout.gen, -int(-streams // self._forecast.streams_per_gen))
        fewest = max(1, for_streams, bounds.least_workers - layout.ctx)
        gen = _least(fewest, layout.gen, lambda gen: self.suffices(Layout(layout.ctx, gen), factor))
        fewest = max(bounds.least_ctx, bounds.least_workers - gen)
        ctx = _least(fewest, layout.ctx, lambda ctx: self.suffices(Layout(ctx, gen), factor))
        return Layout(ctx, gen)


def _least(low: int, high: int, is_enough: Callable[[int], bool]) -> int:
    """Returns the least count from `low` on that is enough, or `high` if none below it is."""
    return low + bisect.bisect_left(range(low, high), True, key=is_enough)
