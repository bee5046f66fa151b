"""A worker's Prometheus metrics, read off its status. A name of vLLM's means what it does there."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from disagg_core.worker_status import WorkerStatus


def exposition(status: WorkerStatus) -> bytes:
    return generate_latest(_Snapshot(status))


class _Snapshot(Collector):
    def __init__(self, status: WorkerStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status, blocks = self._status, self._status.blocks
        counters = {
            "disagg_worker_steps": ("Forward passes.", status.steps),
            "disagg_worker_aborts": ("Requests that ended early in the engine.", status.aborts),
            "disagg_worker_kv_read_bytes": ("KV read from CTX workers.", status.kv_bytes_read),
            "vllm:num_preemptions": ("Requests that gave up their blocks.", status.preemptions),
            "vllm:spec_decode_num_draft_tokens": ("Tokens drafted.", status.draft_tokens),
            "vllm:spec_decode_num_accepted_tokens": ("Drafts that were right.", status.accepted_draft_tokens),
        }
        held = blocks.total - blocks.free - blocks.cached
        gauges = {
            "disagg_worker_requests": ("Requests in flight.", status.requests),
            "vllm:kv_cache_usage_perc": (
                "The share of KV blocks that are held.",
                held / max(1, blocks.total),
            ),
        }
        yield from (CounterMetricFamily(name, *entry) for name, entry in counters.items())
        yield from (GaugeMetricFamily(name, *entry) for name, entry in gauges.items())
        states = GaugeMetricFamily("disagg_worker_kv_blocks", "KV blocks, by state.", labels=["state"])
        for state, count in blocks.model_dump(exclude={"total"}).items():
            states.add_metric([state], count)
        yield states
