"""One rank's work for a step: preparing it on the host, loading its inputs, the forward pass and sampling.

Preparing may overlap an earlier step. The others use the device, and take their turns on one thread. On a
CPU each returns when its work is done. On a GPU it only queues that work, and waits for nothing.
"""

import bisect
import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from disagg_worker.kernels.interface import Batch
from disagg_worker.kernels.kv_cache import KVCache
from disagg_worker.kernels.upload import staged, upload
from disagg_worker.model.graphs import Capture, Replay, batch_buckets
from disagg_worker.model.inputs import Inputs, Layout, PackedBatch
from disagg_worker.model.sampler import Draws, TopLogprobs, sample, score
from disagg_worker.model.slots import Slots
from disagg_worker.model.transformer import Transformer
from disagg_worker.plan import Ints, LogitsProcessors, Logprobs, Plan, StepResult

_LONGEST_REPLAYED_ROW = 16  # on average. Each token reads its row's KV again, which a prefill would not.
_SCORED_AT_ONCE = 128  # logits are a vocabulary wide, so a prompt's are never held whole


@dataclass(slots=True, kw_only=True)
class Prepared:
    plan: Plan
    batch: PackedBatch
    replays_graph: bool
    logits_indices: Ints
    """The tokens of the step after which it samples."""
    sample_slots: Tensor
    draws: Draws
    score_alternatives: int | None


@dataclass(slots=True)
class Forwarded:
    step: Prepared
    logits: Tensor | None
    scores: TopLogprobs | None
    finished: torch.cuda.Event | None


@dataclass(slots=True)
class Sampled:
    """A step's results, which a GPU may still be copying to the host."""

    tokens: Tensor | None
    logprobs: TopLogprobs | None
    scores: TopLogprobs | None
    finished: torch.cuda.Event | None

    def result(self) -> StepResult:
        """Waits for the step. Only then is its KV in memory."""
        if self.finished:
            self.finished.synchronize()
        tokens = [] if self.tokens is None else self.tokens.tolist()
        return StepResult(tokens, _as_lists(self.logprobs), _as_lists(self.scores))


class Runner:
    def __init__(
        self,
        model: Transformer,
        blocks: int,
        block_size: int,
        max_rows: int,
        max_tokens: int,
        capture: Capture | None = None,
    ) -> None:
        self.model = model
        self.block_size = block_size
        self.max_rows = max_rows = min(max_rows, max_tokens)
        # Padding rows have a slot and a block of their own, beyond those that the scheduler knows of.
        self.padding_block = blocks
        self._padding_slot = max_rows
        whole = [KVCache.allocate(group, blocks + 1, block_size, model.device) for group in model.kv_groups]
        self.caches = [KVCache(cache.group, cache.data[:blocks]) for cache in whole]
        self._layer_caches = {layer: view for cache in whole for layer, view in cache.by_layer().items()}
        self._slots = Slots(max_rows + 1, -(-model.max_length // block_size), model.device)
        self._slots.tables[self._padding_slot] = self._slots.host_tables[self._padding_slot] = blocks
        self._inputs = Inputs(self._slots, max_rows, max_tokens, block_size)
        self._forward = model.backend.replayable(functools.partial(model.forward, caches=self._layer_caches))
        self._buckets = batch_buckets(max_rows) if capture else []
        self._graphs = self._capture_decodes(capture) if capture else {}

    def prepare(self, plan: Plan) -> Prepared:
        """Steps must be prepared in the order in which they are to run."""
        self._slots.update_host(plan)
        layout = Layout.of(plan)
        # A row samples after its last tokens.
        unsampled = (plan.counts - plan.samples).cumsum().repeat(plan.samples)
        indices = unsampled + np.arange(len(unsampled))
        slots = layout.token_slots[indices]
        size = self._graph_size(plan)
        return Prepared(
            plan=plan,
            batch=self._inputs.pack(layout.as_decodes(size, self._padding_slot) if size else layout),
            replays_graph=size is not None,
            logits_indices=indices,
            sample_slots=staged(slots, self.model.device),
            draws=Draws.of(self._slots, slots, layout.positions[indices] + 1),
            score_alternatives=self._slots.alternatives(layout.token_slots[plan.scored[:, 0]]),
        )

    def load(self, step: Prepared) -> Batch:
        """The step before must have been sampled."""
        self._slots.update_device(step.plan)
        return self._inputs.load(step.batch)

    @torch.inference_mode()
    def forward(self, step: Prepared, batch: Batch) -> Forwarded:
        if step.replays_graph:
            hidden = self._graphs[step.batch.tokens]()[: len(step.plan.tokens)]
        else:
            hidden = self._forward(batch)
        scores = self._score(hidden, step.plan.scored, step.score_alternatives or 0)
        logits = self._logits(hidden, step.logits_indices) if len(step.logits_indices) else None
        return Forwarded(step, logits, scores, self._mark())

    def sample(self, forwarded: Forwarded, processors: LogitsProcessors) -> Sampled:
        """Rank 0 draws the tokens. Every rank keeps them, for the rows that go on from their last sample."""
        model = self.model
        step = forwarded.step
        tokens = logprobs = None
        if forwarded.logits is not None:
            if model.shard.rank == 0:
                tokens, logprobs = sample(model.backend, forwarded.logits, step.draws, processors)
            else:
                tokens = torch.empty(len(step.logits_indices), dtype=torch.int64, device=model.device)
            model.shard.broadcast(tokens)
            slots = step.sample_slots.to(model.device, non_blocking=True)
            # A row that has failed runs once more before the host hears of it, and needs a valid token.
            self._slots.last_samples.index_copy_(0, slots, tokens.int().relu_())
            tokens = tokens.to("cpu", non_blocking=True)
        return Sampled(tokens, _to_host(logprobs), _to_host(forwarded.scores), self._mark())

    def run(self, plan: Plan) -> StepResult:
        """Does a whole step with no logits processors, and waits for it."""
        step = self.prepare(plan)
        return self.sample(self.forward(step, self.load(step)), LogitsProcessors()).result()

    @torch.inference_mode()
    def fill_with_noise(self) -> None:
        """Makes every block safe to attend to without a prefill. Fresh memory may hold a NaN."""
        for cache in self._layer_caches.values():
            cache.copy_(torch.randn_like(cache[0]))

    def _graph_size(self, plan: Plan) -> int | None:
        count = len(plan.tokens)
        if not self._graphs or count > min(self._buckets[-1], _LONGEST_REPLAYED_ROW * len(plan.slots)):
            return None
        return self._buckets[bisect.bisect_left(self._buckets, count)]

    def _logits(self, hidden: Tensor, indices: Ints) -> Tensor:
        if len(indices) < hidden.shape[0]:
            hidden = hidden.index_select(0, upload(indices, hidden.device))
        return self.model.logits(hidden)

    def _score(self, hidden: Tensor, scored: Ints, alternatives: int) -> TopLogprobs | None:
        parts = []
        for first in range(0, len(scored), _SCORED_AT_ONCE):
            indices, tokens = scored[first : first + _SCORED_AT_ONCE].T.copy()
            logits = self._logits(hidden, indices)
            if self.model.shard.rank == 0:
                parts.append(score(self.model.backend, logits, upload(tokens, hidden.device), alternatives))
        if not parts:
            return None
        return torch.cat([ids for ids, _ in parts]), torch.cat([values for _, values in parts])

    def _mark(self) -> torch.cuda.Event | None:
        """Returns an event that follows all the work queued so far, if there is a queue."""
        if self.model.device.type != "cuda":
            return None
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event

    @torch.inference_mode()
    def _capture_decodes(self, capture: Capture) -> dict[int, Replay]:
        no_rows = Layout(*np.zeros((len(Layout._fields), 0), np.int64))
        graphs = {}
        for size in reversed(self._buckets):  # the smaller ones reuse the largest one's memory
            batch = self._inputs.load(self._inputs.pack(no_rows.as_decodes(size, self._padding_slot)))
            graphs[size] = capture(functools.partial(self._forward, batch))
        return graphs


def _to_host(logprobs: TopLogprobs | None) -> TopLogprobs | None:
    if logprobs is None:
        return None
    ids, values = logprobs
    return ids.to("cpu", non_blocking=True), values.to("cpu", non_blocking=True)


def _as_lists(logprobs: TopLogprobs | None) -> Logprobs | None:
    return None if logprobs is None else Logprobs(logprobs[0].tolist(), logprobs[1].tolist())
