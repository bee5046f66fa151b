"""All the choices of one request, and the deltas that its client has yet to be sent."""

import asyncio
import time

from disagg_core.errors import Code, RequestError
from disagg_router.api.job import Job
from disagg_router.choice import Choice, Delta
from disagg_router.metrics import Metrics
from disagg_router.workers.dispatcher import Dispatcher

MAX_UNREAD_TOKENS = 8192


class Generation:
    """Reads from the workers at their pace, whatever the client's, so that it holds up no one."""

    def __init__(self, job: Job, dispatcher: Dispatcher) -> None:
        self.job = job
        self.choices = [Choice(job, i, dispatcher, self._emit) for i in range(len(job.prompts) * job.body.n)]
        self.error: RequestError | None = None
        self.ended_at: float | None = None
        """Set once every leg is closed and the last delta is out."""
        self._dispatcher = dispatcher
        self._unread: list[Delta] = []
        self._news = asyncio.Event()
        self._stop = asyncio.Event()

    async def run(self, response_id: str, label: str | None, metrics: Metrics) -> None:
        async def one(choice: Choice) -> None:
            try:
                completed = await choice.run(response_id, label, metrics)
            except RequestError as error:
                self.stop(error)
            else:
                if not completed or all(choice.finish for choice in self.choices):
                    self.stop()

        try:
            with self._dispatcher.admit(len(self.choices)):
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(one(choice)) for choice in self.choices]
                    await self._stop.wait()
                    for task in tasks:
                        task.cancel()
        except RequestError as error:
            self.stop(error)
        if not self.error:
            for choice in self.choices:
                choice.cancel()
        self.ended_at = time.monotonic()
        self._news.set()

    def stop(self, error: RequestError | None = None) -> None:
        """Without an error, the choices that have not finished end as cancelled."""
        if not self._stop.is_set():
            self.error = error
            self._stop.set()

    async def read(self) -> list[Delta]:
        """The deltas since the last call. Empty at the end, where it raises if the request failed."""
        while not self._unread and self.ended_at is None:
            self._news.clear()
            await self._news.wait()
        deltas, self._unread = self._unread, []
        if not deltas and self.error:
            raise self.error
        return deltas

    def _emit(self, delta: Delta) -> None:
        self._unread.append(delta)
        self._news.set()
        if len(self._unread) > MAX_UNREAD_TOKENS and self.job.body.stream:
            problem = f"The client fell more than {MAX_UNREAD_TOKENS} tokens behind the stream."
            self.stop(RequestError(Code.CLIENT_TOO_SLOW, problem))
