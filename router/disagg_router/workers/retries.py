"""Whether a choice gets another attempt, and where it had better not go."""

from collections.abc import Iterable

from disagg_core.errors import Code, RequestError
from disagg_core.wire import HEARTBEAT_SECONDS, Failure
from disagg_router.workers.need import Pair
from disagg_router.workers.remote import Remote

RETRY_SECONDS = 1.5 * HEARTBEAT_SECONDS  # for the pool to learn what became of the workers


class Retries:
    def __init__(self, limit: int) -> None:
        self.last: Failure | None = None
        self.failed: set[Remote] = set()
        self._limit = limit
        self._in_a_row = 0
        self._were_working: list[set[Remote]] = []  # for each failed attempt

    def progress(self) -> None:
        self._in_a_row = 0

    def note(self, failure: Failure, pair: Pair, working: Iterable[Remote]) -> None:
        """Raises if the failure is final."""
        self.last = failure
        self._in_a_row += 1
        if failure.final:
            raise RequestError(failure.code, failure.message, final=True)
        if not failure.code.retryable or self._in_a_row > self._limit or pair.gen.gate_closed:
            raise RequestError(failure.code, failure.message)
        self._were_working.append(set(working))
        if failure.code in (Code.GEN_FAILED, Code.WORKER_STALLED) or pair.gen.status.role == "ctx":
            self.failed.add(pair.gen)
        if pair.ctx and failure.code is not Code.GEN_FAILED:
            self.failed.add(pair.ctx)

    def check_not_deadly(self) -> None:
        """A request that kills workers must not go on to kill them all.

        It takes two attempts to show that, since the workers of one may have shared a node that is gone.
        """
        deaths = [{worker for worker in working if worker.died} for working in self._were_working]
        dead: set[Remote] = set().union(*deaths)
        if self.last and len(dead) >= 2 and sum(map(bool, deaths)) >= 2:
            names = " and ".join(sorted(worker.status.name for worker in dead))
            problem = (
                f"{self.last.message} The request was on {names} when they died, so it is not tried again."
            )
            raise RequestError(self.last.code, problem, final=True)
