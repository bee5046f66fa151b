"""Each of the drill's faults is a signal to processes that the drill itself has started."""

import asyncio
import contextlib
import random
import signal
from dataclasses import dataclass
from typing import Literal, cast

import psutil

from disagg_cli.local.deployment import TURN_SECONDS
from disagg_cli.local.slot import Slot
from disagg_core.spec import Role, Spec
from disagg_core.worker_status import WorkerStatus


@dataclass(frozen=True)
class Fault:
    victim: Slot
    action: Literal["kill", "freeze", "pause"]
    """A freeze lasts until the supervisor acts. A pause ends, so what was held up arrives late."""
    rank: int | None
    """The fault strikes this rank's engine. With None, it strikes the whole worker."""
    pause_seconds: float

    @property
    def kind(self) -> str:
        return f"{self.action} {self.victim.component.upper()}{' engine' if self.rank is not None else ''}"

    async def strike(self) -> None:
        """Returns once the fault is over, or its victim has been replaced."""
        while not (status := self.victim.worker) or status.state != "Serving":
            await asyncio.sleep(TURN_SECONDS)
        run = self.victim.run
        processes = []
        for pid in self._pids(status):
            with contextlib.suppress(psutil.NoSuchProcess):
                processes.append(psutil.Process(pid))  # psutil notices if the pid is reused.
        _send(processes, signal.SIGKILL if self.action == "kill" else signal.SIGSTOP)
        if self.action == "pause":
            await asyncio.sleep(self.pause_seconds)
            _send(processes, signal.SIGCONT)
            return
        while self.victim.run == run:
            await asyncio.sleep(TURN_SECONDS)

    def _pids(self, status: WorkerStatus) -> list[int]:
        if self.rank is not None:
            return [status.engine_pids[self.rank]]
        return [status.pid, *(follower.pid for follower in self.victim.followers), *status.engine_pids]


def choose_fault(workers: list[Slot], rng: random.Random, spec: Spec) -> Fault:
    actions: list[Literal["kill", "freeze", "pause"]] = ["kill", "freeze", "pause"]
    pause = rng.uniform(0.2, 1.5) * spec.recovery.peer_timeout_seconds
    victim = rng.choice(workers)
    action = rng.choice(actions)
    draw = rng.random()
    rank = int(2 * draw * spec.workers(cast(Role, victim.component)).tensor_parallel) if draw < 0.5 else None
    return Fault(victim, action, rank, pause)


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
