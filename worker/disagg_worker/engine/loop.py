"""The engine loop: take commands, run a step, report. It waits on nothing but its own inbox."""

import time
from typing import NoReturn

from disagg_core.errors import Code
from disagg_core.wire import HEARTBEAT_SECONDS, Failure, Generate
from disagg_worker.engine.channel import Channel
from disagg_worker.engine.grammars import Grammars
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
from disagg_worker.engine.step import Steps
from disagg_worker.scheduling.gated import GatedScheduler
from disagg_worker.scheduling.scheduler import Scheduler
from disagg_worker.scheduling.sequence import Generation, Matcher, Prefill
from disagg_worker.transfer.interface import RemoteRead, Transfers


class Engine:
    def __init__(
        self,
        channel: Channel,
        scheduler: Scheduler,
        steps: Steps,
        grammars: Grammars,
        reads: Transfers[RemoteRead] | None,
    ) -> None:
        self._channel = channel
        self._scheduler = scheduler
        self._steps = steps
        self._grammars = grammars
        self._reads = reads
        self._gate = scheduler.gate if isinstance(scheduler, GatedScheduler) else None
        self._counters = Counters(fill_gate=self._gate.status if self._gate else None)

    def run(self) -> NoReturn:
        scheduler, plan = self._scheduler, None
        while True:
            for command in self._channel.receive(timeout=0 if plan else HEARTBEAT_SECONDS):
                self._obey(command, time.monotonic())
            self._poll_reads()
            self._poll_grammars()
            if plan := scheduler.plan(time.monotonic()):
                if scheduler.events:  # a peer need not wait for this step to hear of them
                    self.report()
                scheduler.finish(plan, self._steps.run(plan), time.monotonic())
                self._counters.steps += 1
            self.report()

    def report(self) -> None:
        scheduler, counters = self._scheduler, self._counters
        counters.sequences = len(scheduler.sequences) + len(self._grammars)
        counters.preemptions = scheduler.preemptions
        counters.draft_tokens = scheduler.draft_tokens
        counters.accepted_draft_tokens = scheduler.accepted_draft_tokens
        counters.reads = len(scheduler.reads)
        counters.blocks = scheduler.ledger.counts()
        counters.quarantine = scheduler.reads.quarantine(time.monotonic())
        self._channel.send(Report(scheduler.events, counters))
        scheduler.events.clear()

    def _obey(self, command: Command, now: float) -> None:
        scheduler = self._scheduler
        match command:
            case Generate(grammar=str()):
                self._grammars.start(command)
            case Generate():
                scheduler.add(self._generation(command, None), now)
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
                self._counters.aborts += self._grammars.abandon(attempt) or scheduler.remove(attempt)
            case ArmGate() if self._gate:
                self._gate.arm()

    def _generation(self, request: Generate, matcher: Matcher | None) -> Generation:
        known = len(request.tokens)
        return Generation(
            id=request.attempt,
            tokens=request.tokens,
            max_length=known + request.max_tokens,
            min_length=known + request.min_tokens,
            prompt_length=known - request.resumed,
            unscored=known - 1 if request.score_prompt else 0,
            sampling=request.sampling,
            stop_tokens=frozenset(request.stop_tokens),
            matcher=matcher,
            source=request.source if self._reads and not request.score_prompt else None,
        )

    def _poll_grammars(self) -> None:
        scheduler = self._scheduler
        for request, matcher in self._grammars.poll():
            if isinstance(matcher, str):
                problem = f"{scheduler.name}: the grammar failed: {matcher}"
                scheduler.events.append((request.attempt, Failure(Code.GRAMMAR_FAILED, problem)))
            else:
                scheduler.add(self._generation(request, matcher), time.monotonic())

    def _poll_reads(self) -> None:
        if self._reads is None:
            return
        while self._scheduler.abandoned_reads:
            self._reads.abandon(self._scheduler.abandoned_reads.pop())
        for ended in self._reads.poll():
            self._counters.kv_bytes_read += ended.bytes
            self._scheduler.read_ended(ended.id, ended.error, time.monotonic())
