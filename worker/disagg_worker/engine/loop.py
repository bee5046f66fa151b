"""The engine loop: take commands, run a step, report. It waits on nothing but its own inbox."""

import time
from typing import NoReturn

from disagg_core.wire import HEARTBEAT_SECONDS, Generate
from disagg_worker.engine.channel import Channel
from disagg_worker.engine.messages import (
    Abort,
    ArmGate,
    Command,
    Confirmed,
    Counters,
    EndLease,
    Offered,
    Report,
    StartPrefill,
)
from disagg_worker.model.executor import Executor
from disagg_worker.model.sampler import sample
from disagg_worker.scheduling.gated import GatedScheduler
from disagg_worker.scheduling.scheduler import Scheduler
from disagg_worker.scheduling.sequence import Generation, Prefill
from disagg_worker.scheduling.step import StepPlan, StepResult
from disagg_worker.transfer.interface import RemoteRead, Transfers


class Engine:
    def __init__(
        self, channel: Channel, scheduler: Scheduler, executor: Executor, reads: Transfers[RemoteRead] | None
    ) -> None:
        self._channel = channel
        self._scheduler = scheduler
        self._executor = executor
        self._reads = reads
        self._gate = scheduler.gate if isinstance(scheduler, GatedScheduler) else None
        self._counters = Counters(fill_gate=self._gate.status if self._gate else None)

    def run(self) -> NoReturn:
        scheduler, plan = self._scheduler, None
        while True:
            for command in self._channel.receive(timeout=0 if plan else HEARTBEAT_SECONDS):
                self._obey(command, time.monotonic())
            self._poll_reads()
            if plan := scheduler.plan(time.monotonic()):
                if scheduler.events:  # a peer need not wait for this step to hear of them
                    self.report()
                scheduler.finish(plan, self._step(plan), time.monotonic())
            self.report()

    def report(self) -> None:
        scheduler, counters = self._scheduler, self._counters
        counters.sequences = len(scheduler.sequences)
        counters.preemptions = scheduler.preemptions
        counters.reads = len(scheduler.reads)
        counters.blocks = scheduler.ledger.counts()
        counters.quarantine = scheduler.reads.quarantine(time.monotonic())
        self._channel.send(Report(scheduler.events, counters))
        scheduler.events.clear()

    def _obey(self, command: Command, now: float) -> None:
        scheduler = self._scheduler
        match command:
            case Generate():
                generation = Generation(
                    id=command.attempt,
                    tokens=command.tokens,
                    max_length=len(command.tokens) + command.max_tokens,
                    sampling=command.sampling,
                    stop_tokens=frozenset(command.stop_tokens),
                    source=command.source if self._reads else None,
                )
                scheduler.add(generation, now)
            case StartPrefill(attempt, tokens, first_block):
                scheduler.add(Prefill(id=attempt, tokens=tokens, first_block=first_block), now)
            case Offered(attempt, offer, pool):
                assert self._reads
                for read in scheduler.offered(attempt, offer, now):
                    self._reads.start(read.id, RemoteRead(read.peer, pool, read.remote, read.local))
            case Confirmed(attempt):
                scheduler.confirmed(attempt, now)
            case EndLease(attempt):
                scheduler.remove(attempt)
            case Abort(attempt):
                self._counters.aborts += scheduler.remove(attempt)
            case ArmGate() if self._gate:
                self._gate.arm()

    def _poll_reads(self) -> None:
        if self._reads is None:
            return
        while self._scheduler.abandoned_reads:
            self._reads.abandon(self._scheduler.abandoned_reads.pop())
        for ended in self._reads.poll():
            self._counters.kv_bytes_read += ended.bytes
            self._scheduler.read_ended(ended.id, ended.error, time.monotonic())

    def _step(self, plan: StepPlan) -> StepResult:
        sampling = {index: row.sampling for index, row in enumerate(plan.rows) if row.sampling}
        logits = self._executor.run(plan.rows, list(sampling))
        result = StepResult([])
        if sampling:
            positions = [row.start + len(row.tokens) for row in plan.rows if row.sampling]
            result = StepResult(*sample(logits, list(sampling.values()), positions))
        self._executor.wait()  # blocks are offered and cached next
        self._counters.steps += 1
        return result
