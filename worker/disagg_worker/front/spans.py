"""The front makes the spans of a leg's prefill from the durations that the engine reports."""

import time

from disagg_core.tracing import Span
from disagg_core.wire import Prefilled


def record_stages(leg: Span, prefilled: Prefilled) -> None:
    """Records the stages back to back, so that the last one ends now.

    A transfer overlaps the prefill, so its span is only the part that came after.
    """
    stages = {"queue": prefilled.queue, "prefill": prefilled.prefill, "transfer": prefilled.transfer}
    start = time.time() - sum(stages.values())
    for name, seconds in stages.items():
        if seconds or name != "transfer":
            leg.record(name, start, start + seconds)
        start += seconds
