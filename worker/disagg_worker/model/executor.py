"""Running steps in the background, so that the host plans the next one meanwhile.

A step is launched in two halves: its forward pass, and then its sampling, once the tokens of the step
before are known. The halves run in the order of their launches, on one thread. A second thread waits for a
GPU to finish each step, so that the first can go on to queue the next.
"""

import functools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from disagg_worker.kernels.interface import Batch
from disagg_worker.model.runner import Forwarded, Runner
from disagg_worker.plan import LogitsProcessors, Plan, StepResult


class Executor:
    def __init__(self, runner: Runner, on_result: Callable[[], None] = lambda: None) -> None:
        """`on_result` is called from another thread whenever a step has finished or failed."""
        self.runner = runner
        self._on_result = on_result
        self._is_gpu = runner.model.device.type == "cuda"
        self._running = ThreadPoolExecutor(1, "runner", initializer=self._choose_device)
        self._waiting = ThreadPoolExecutor(1, "results", initializer=self._choose_device)
        self._unsampled: Future[Forwarded] | None = None
        self._results: deque[Future[StepResult]] = deque()
        self._next_load: list[Callable[[], list[Batch]]] = []  # of the step after the last that was sampled
        self._began = 0.0

    @property
    def in_flight(self) -> int:
        """The number of steps that have been launched, and whose results have not been taken."""
        return len(self._results) + self.awaits_sampling

    @property
    def awaits_sampling(self) -> bool:
        return self._unsampled is not None

    @property
    def has_result(self) -> bool:
        return bool(self._results) and self._results[0].done()

    @property
    def step_seconds(self) -> float:
        """How long the oldest step in flight has had the device."""
        return time.monotonic() - self._began if self.in_flight else 0.0

    def launch(self, plan: Plan) -> None:
        """Starts a step's forward pass, and returns at once."""
        assert not self.awaits_sampling
        if not self.in_flight:
            self._began = time.monotonic()
        step = self.runner.prepare(plan)
        load = functools.cache(lambda: self.runner.load(step))
        self._next_load.append(load)
        self._unsampled = self._running.submit(lambda: self.runner.forward(step, load()))

    def has_logits(self) -> bool:
        """Says whether the device has finished the forward pass that awaits its sampling."""
        assert self._unsampled
        if not self._unsampled.done():
            return False
        finished = self._unsampled.result().finished
        return finished is None or bool(finished.query())

    def sample(self, processors: LogitsProcessors) -> None:
        """Starts the second half of the last step, and returns at once."""
        forwarded = self._unsampled
        assert forwarded
        self._unsampled = None
        self._next_load = []
        if self._is_gpu:
            queued = self._running.submit(lambda: self.runner.sample(forwarded.result(), processors))
            result = self._waiting.submit(lambda: queued.result().result())
        else:
            result = self._running.submit(self._finish_on_cpu, forwarded, processors, self._next_load)
        on_result = self._on_result
        result.add_done_callback(lambda _: on_result())
        self._results.append(result)

    def result(self) -> StepResult:
        """Waits for the oldest step, and raises whatever it raised."""
        result = self._results.popleft().result()
        self._began = time.monotonic()
        return result

    def _finish_on_cpu(
        self,
        forwarded: Future[Forwarded],
        processors: LogitsProcessors,
        next_load: list[Callable[[], list[Batch]]],
    ) -> StepResult:
        """Loads the next step first, since the result wakes the engine, which then holds the interpreter."""
        result = self.runner.sample(forwarded.result(), processors).result()
        for load in next_load:
            load()
        return result

    def _choose_device(self) -> None:
        """Each thread has a current GPU of its own, which starts as the first."""
        if self._is_gpu:
            torch.cuda.set_device(self.runner.caches[0].data.device)
