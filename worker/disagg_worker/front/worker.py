"""A worker's life: loading, serving, draining, and going down with a word on why."""

import asyncio
import logging
import os
import time
from pathlib import Path

from disagg_core import process, wire
from disagg_core.deadline import ProgressDeadline
from disagg_core.errors import GATE_FAILURES, ROLE_FAILED, Code, Reason
from disagg_core.settings import WorkerSettings
from disagg_core.worker_status import Fault, GateFailure, Progress, State, WorkerStatus
from disagg_worker.engine.messages import ArmGate, Counters, Loaded, Loading, Report
from disagg_worker.front.engine_process import EngineProcess
from disagg_worker.front.legs import Legs
from disagg_worker.front.memory import oom_kills

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_NOTICE_SECONDS = 1  # for every router to hear that the worker drains
_LAST_WORD_SECONDS = 3 * wire.HEARTBEAT_SECONDS  # for every router to hear of a fault
_LINGER_SECONDS = 10  # for a supervisor to read the fault. If none acts, exiting lets the kubelet.


class Worker:
    def __init__(self, settings: WorkerSettings, incarnation: str, engine: EngineProcess) -> None:
        self.settings = settings
        self.incarnation = incarnation
        self.engine = engine
        self.legs = Legs(settings.peer_timeout)
        self.state: State = "Loading"
        self.loaded: Loaded | None = None
        self.fingerprint: str | None = None
        self.reached = False
        self.fault: Fault | None = None
        self.exit_code: asyncio.Future[int] = asyncio.Future()
        self._progress: Progress | None = Progress(activity="Starting")
        self._counters = Counters()
        self._engine_clock = ProgressDeadline(settings.stall_timeout)
        self._draining_since: float | None = None
        self._down_since = 0.0
        self._arm_gate = bool(settings.fill_gate and settings.fill_gate.once)

    @property
    def working(self) -> bool:
        return self.state in ("Serving", "Draining")

    def status(self, url: str) -> WorkerStatus:
        counters, loaded = self._counters, self.loaded
        return WorkerStatus(
            name=self.settings.name,
            role=self.settings.role,
            url=url,
            pid=os.getpid(),
            incarnation=self.incarnation,
            state=self.state,
            reached=self.reached,
            fingerprint=self.fingerprint,
            model=loaded.model if loaded else None,
            progress=self._progress,
            backend=loaded.backend if loaded else None,
            engine_pids=[self.engine.pid],
            max_batch_size=self.settings.max_batch_size,
            steps=counters.steps,
            requests=max(len(self.legs), counters.sequences if self.working else 0),
            preemptions=counters.preemptions,
            aborts=counters.aborts,
            draft_tokens=counters.draft_tokens,
            accepted_draft_tokens=counters.accepted_draft_tokens,
            reads=counters.reads,
            kv_bytes_read=counters.kv_bytes_read,
            blocks=counters.blocks,
            quarantine=counters.quarantine if self.working else [],
            fill_gate=counters.fill_gate,
            fault=self.fault,
        )

    def heard(self, heartbeat: wire.Heartbeat) -> None:
        self.legs.heard_from(heartbeat.router, time.monotonic())
        self.reached |= heartbeat.reached == self.incarnation
        if self._arm_gate and heartbeat.complete and self.reached:
            self._arm_gate = False
            self.engine.send(ArmGate())

    def failure(self, problem: str) -> wire.Failure:
        if isinstance(self.fault, GateFailure):
            return wire.Failure(GATE_FAILURES[self.fault.reason], self.fault.message)
        code = Code.WORKER_STALLED if self.state == "Stalled" else ROLE_FAILED[self.settings.role]
        return wire.Failure(code, f"{self.settings.name}: {problem}")

    def drain(self) -> None:
        if self.state == "Serving":
            log.info("Draining %d requests.", len(self.legs))
            self.state, self._draining_since = "Draining", time.monotonic()
        elif self.state != "Draining":
            wait = max(0, self._down_since + _LAST_WORD_SECONDS - time.monotonic())
            asyncio.get_running_loop().call_later(wait, self._exit, 0)

    async def listen(self) -> None:
        """Hands on what the engine says, for as long as it lives."""
        earlier_kills = oom_kills()
        async for update in self.engine.updates():
            match update:
                case Report():
                    self._counters = update.counters
                    self._engine_clock.progress(time.monotonic())
                    for attempt, event in update.events:
                        if leg := self.legs.get(attempt):
                            leg.tell(event)
                    if (gate := update.counters.fill_gate) and gate.state == "Failed" and gate.failure:
                        self._go_down("Failed" if gate.failure.reason.incurable else "Stalled", gate.failure)
                case Loading():
                    if update.fault and update.fault != self.fault:
                        log.warning("%s Trying again.", update.fault.message)
                    self._progress, self.fault = update.progress, update.fault
                case Loaded():
                    self.loaded, self.fingerprint = update, update.model.identity.fingerprint
                    self.state, self._progress, self.fault = "Serving", None, None
                    log.info(
                        "Serving on %s with %d KV blocks.", update.model.device, self._counters.blocks.total
                    )
                case Fault():
                    self._go_down("Failed", update)
        ending = process.describe_exit(await self.engine.wait())
        fault = Fault(reason=Reason.CRASHED, message=f"The engine {ending}.")
        if oom_kills() > earlier_kills:
            limit = f"spec.{self.settings.role}.resources.limits.memory"
            fault = Fault(
                reason=Reason.OUT_OF_MEMORY, message=f"The engine ran out of memory. Raise {limit}."
            )
        self._go_down("Failed", fault)

    async def watch(self) -> None:
        """Holds the engine, the routers and a drain to their deadlines."""
        settings, last = self.settings, time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now, was_paused = time.monotonic(), time.monotonic() - last > 5 * _TICK_SECONDS
            last = now
            if was_paused or not self.working:  # what came during a pause of ours has not been read yet
                continue
            self.legs.drop_silent_routers(ROLE_FAILED[settings.role], settings.name, now)
            if self._engine_clock.expired(now):
                await self._stall()
            elif self._draining_since is not None:
                self._continue_drain(now - self._draining_since)

    async def _stall(self) -> None:
        problem = (
            f"The engine made no progress for {self.settings.stall_timeout:g} s "
            "(spec.recovery.stallTimeoutSeconds). Its stacks are in the worker's log."
        )
        self._go_down("Stalled", Fault(reason=Reason.WORKER_STALLED, message=problem))
        await self.engine.dump_stacks()
        self.engine.kill()  # which also ends the reads that peers have in flight from it

    def _continue_drain(self, elapsed: float) -> None:
        if (gate := self._counters.fill_gate) and gate.state != "Open":
            for leg in self.legs:
                leg.tell(self.failure("it is shutting down, so its fill gate will not open."))
        if elapsed >= min(_NOTICE_SECONDS, self.settings.drain_seconds) and not self.legs:
            self._exit(0)
        elif elapsed >= self.settings.drain_seconds:
            for leg in self.legs:
                leg.tell(self.failure("it is shutting down, and spec.recovery.drainSeconds has passed."))
            self._exit(0)

    def _go_down(self, state: State, fault: Fault) -> None:
        if self.state in ("Stalled", "Failed") or self.exit_code.done():
            return
        log.error("%s: %s", fault.reason, fault.message)
        self.state, self.fault, self._progress = state, fault, None
        self._down_since = time.monotonic()
        if self.settings.last_words:
            Path(self.settings.last_words).write_text(fault.model_dump_json())
        for leg in self.legs:
            leg.tell(self.failure(fault.message))
        if not fault.reason.incurable:  # a restart would only hide the cause
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._exit, 1)

    def _exit(self, code: int) -> None:
        if not self.exit_code.done():
            self.exit_code.set_result(code)
