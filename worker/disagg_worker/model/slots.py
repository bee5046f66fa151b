"""What the runner remembers of each admitted sequence. Plans change it by deltas."""

import numpy as np
import torch
from numpy.typing import NDArray

from disagg_worker.kernels.upload import upload
from disagg_worker.plan import Ints, Plan, SamplerSettings

_NO_LOGPROBS = -1


class Slots:
    """The host's arrays change when a step is launched, and the device's when that step runs.

    A slot needs no clearing when its sequence leaves, since the next one writes all that it reads.
    """

    def __init__(self, count: int, table_length: int, device: torch.device) -> None:
        self.tables = torch.zeros(count, table_length, dtype=torch.int32, device=device)
        self.host_tables: Ints = np.zeros((count, table_length), np.int32)
        self.last_samples = torch.zeros(count, dtype=torch.int32, device=device)
        self.settings = np.zeros((count, 4), np.float32)
        """Each slot's temperature, min_p, top_p and top_k."""
        self.seeds = np.zeros((count, 2), np.int64)
        """Each slot's seed and choice."""
        self._logprobs = np.full(count, _NO_LOGPROBS)

    def join(self, slot: int, settings: SamplerSettings) -> None:
        self.settings[slot] = settings.temperature, settings.min_p, settings.top_p, settings.top_k
        self.seeds[slot] = settings.seed, settings.choice
        self._logprobs[slot] = _NO_LOGPROBS if settings.logprobs is None else settings.logprobs

    def update_host(self, plan: Plan) -> None:
        for slot, settings in plan.joined:
            self.join(slot, settings)
        slots, indices, blocks = plan.new_blocks.T
        self.host_tables[slots, indices] = blocks

    def update_device(self, plan: Plan) -> None:
        if len(plan.new_blocks):
            slots, indices, blocks = upload(plan.new_blocks, self.tables.device).unbind(1)
            self.tables[slots, indices] = blocks

    def alternatives(self, slots: NDArray[np.integer]) -> int | None:
        """Returns the most that any of these slots asks for, or None if none wants logprobs."""
        most = int(self._logprobs[slots].max(initial=_NO_LOGPROBS))
        return None if most == _NO_LOGPROBS else most
