"""A forecast says what share of the measured traffic a layout would have served within the targets.

The traffic is replayed second by second as a fluid. Streams live for as long as their output takes, and must
fit the GENs' steps. Prompts queue for the CTXs, and for the time that the GENs have left over. So a burst
counts as a burst, and not as the mean rate of its minute. This takes a millisecond, where the simulator,
which follows every request, takes seconds.
"""

import bisect
import math
import statistics
from typing import NamedTuple

from disagg_core.planning.costs import PACE, Costs
from disagg_core.planning.traffic import Traffic
from disagg_core.spec import Targets

# Workers are sized for at least this multiple of the idle latency. Getting closer takes ever more workers.
_LEAST_SLACK = 1.25
_UNREACHABLE_SLACK = 4
_SMOOTHING_SECONDS = 5
# The formula for random arrivals is capped at this utilisation. Beyond it, the fluid's backlog takes over.
_MOST_UTILISATION = 0.9
_MOST_POOL_SHARE = 0.9


class Layout(NamedTuple):
    ctx: int
    gen: int

    @property
    def workers(self) -> int:
        return self.ctx + self.gen

    def __str__(self) -> str:
        return f"{self.ctx} CTX + {self.gen} GEN"


class Capacity(NamedTuple):
    """A capacity describes what one worker of each role can do."""

    ctx: Costs
    gen: Costs
    places: int
    pool_tokens: int


class _Load(NamedTuple):
    """This is the load in one second in which requests arrived."""

    age: int
    idle_seconds: int
    """This many seconds without arrivals came just before this one."""
    arrivals: float
    streams: float
    prompt_seconds: float
    recent_prompt_seconds: float
    """This is a moving average of `prompt_seconds` over the last few seconds."""


class Forecast:
    def __init__(self, targets: Targets, capacity: Capacity, traffic: Traffic, window: int) -> None:
        """The traffic must have samples, and arrivals within the last `window` seconds."""
        samples = traffic.samples
        self._costs = capacity.gen
        self.mean_prompt = statistics.fmean(each.prompt_tokens for each in samples)
        self.mean_output = statistics.fmean(each.output_tokens for each in samples)
        self.cached_share = statistics.fmean(each.cached_tokens for each in samples) / self.mean_prompt
        self._context = statistics.fmean(
            [each.prompt_tokens + each.output_tokens / 2 for each in samples],
            [each.output_tokens for each in samples],
        )
        self.least_gap = self._step_seconds(1)
        self._prefills = sorted(
            capacity.ctx.step + capacity.ctx.chunk_seconds(cached, prompt - cached)
            for prompt, cached, _ in samples
        )
        rank = math.ceil(len(samples) * targets.percentile / 100) - 1
        self.least_first_token = self._prefills[rank] + self.least_gap
        """This is the time to the first token on idle workers, at the targets' percentile."""
        self._prefill_budget = _sizing_target(targets.ttft_seconds, self.least_first_token) - self.least_gap
        in_reach = bisect.bisect(self._prefills, targets.ttft_seconds - self.least_gap) / len(samples)
        self._most_attainment = in_reach if self.least_gap <= targets.itl_seconds else 0
        self._mean_prefill = statistics.fmean(self._prefills)
        self._residual_prefill = statistics.fmean(self._prefills, self._prefills) / 2
        self.streams_per_gen = self._most_streams(targets, capacity)
        self._gap = self._step_seconds(self.streams_per_gen)
        self._loads = self._replay(traffic, window)
        self.rate = sum(load.arrivals for load in self._loads) / window

    def attainment(self, layout: Layout, factor: float = 1, last_seconds: float = math.inf) -> float:
        """Returns the share of requests that would have met the targets, with `factor` times the traffic.

        Only the requests of the `last_seconds` count. If none came then, the latest arrivals count.
        """
        oldest = max(last_seconds - 1, self._loads[-1].age)
        backlog = 0.0
        met = 0.0
        for load in self._loads:
            rows = factor * load.streams / layout.gen
            spare = max(0.0, 1 - min(1, rows) * self._step_seconds(max(1, rows)) / self._gap)
            servers = layout.ctx + layout.gen * spare
            before = max(0.0, backlog - load.idle_seconds * layout.workers)
            backlog = max(0.0, before + factor * load.prompt_seconds - servers)
            if load.age <= oldest and rows <= self.streams_per_gen and servers:
                slack = self._prefill_budget - (before + backlog) / 2 / servers
                speed = 1 if layout.ctx else spare
                met += load.arrivals * self._share_in_time(
                    slack * speed, servers / speed, factor * load.recent_prompt_seconds / servers
                )
        return met / sum(load.arrivals for load in self._loads if load.age <= oldest)

    def prediction(self, layout: Layout, last_seconds: float = math.inf) -> float:
        """Returns the attainment against the spec's own targets, even where looser ones size the workers."""
        return round(min(self.attainment(layout, 1, last_seconds), self._most_attainment), 3)

    def _share_in_time(self, slack: float, servers: float, utilisation: float) -> float:
        """Returns the share of prompts that are done in time. The wait is by Sakasegawa's M/G/c formula."""
        short_enough = bisect.bisect(self._prefills, slack) / len(self._prefills)
        utilisation = min(utilisation, _MOST_UTILISATION)
        wait_probability: float = utilisation ** (math.sqrt(2 * (servers + 1)) - 1)
        mean_wait = self._residual_prefill / (servers * (1 - utilisation))
        return short_enough * (
            1 - wait_probability * math.exp(-max(0, slack - self._mean_prefill) / mean_wait)
        )

    def _step_seconds(self, rows: float) -> float:
        return self._costs.decode_seconds(rows, rows * self._context)

    def _most_streams(self, targets: Targets, capacity: Capacity) -> float:
        gap = max(PACE * _sizing_target(targets.itl_seconds, self.least_gap), _LEAST_SLACK * self.least_gap)
        per_stream = self._step_seconds(2) - self.least_gap
        by_time = 1 + (gap - self.least_gap) / per_stream if per_stream else math.inf
        return max(1, min(by_time, capacity.places, _MOST_POOL_SHARE * capacity.pool_tokens / self._context))

    def _replay(self, traffic: Traffic, window: int) -> list[_Load]:
        lifetime = self.mean_output * self._gap
        loads = []
        streams = 0.0
        recent = 0.0
        last_age = traffic.seconds[0].age + 1
        for second in filter(lambda each: each.arrivals, traffic.seconds):
            elapsed = last_age - second.age
            last_age = second.age
            prompt_seconds = second.prompt_tokens * self._mean_prefill / self.mean_prompt
            streams = _moving_average(streams, second.arrivals * lifetime, elapsed, lifetime)
            recent = _moving_average(recent, prompt_seconds, elapsed, _SMOOTHING_SECONDS)
            if second.age < window:
                loads.append(_Load(second.age, elapsed - 1, second.arrivals, streams, prompt_seconds, recent))
        return loads


def _sizing_target(target: float, on_idle_workers: float) -> float:
    """Returns the latency to size for. An unreachable target gives way to one that only avoids overload."""
    if target < on_idle_workers:
        return _UNREACHABLE_SLACK * on_idle_workers
    return max(target, _LEAST_SLACK * on_idle_workers)


def _moving_average(mean: float, value: float, elapsed: int, seconds: float) -> float:
    """Moves an exponential mean on by `elapsed` seconds, of which only the last has the value."""
    return mean * math.exp(-elapsed / seconds) - value * math.expm1(-1 / seconds)
