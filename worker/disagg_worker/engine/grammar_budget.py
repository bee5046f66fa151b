"""Each request has a CPU budget for its grammar, so that a slow grammar cannot hold up other requests.

All the choices of a request share one account. Its jobs run one at a time, and each goes to the back of the
threads' queue, so a request with 128 choices delays another by one mask and not by 128. After a slow job the
next runs on a thread that only slow ones share. An account that has spent its budget runs nothing more.
"""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

BUDGET_SECONDS = 5
SECONDS_PER_TOKEN = 0.01
OVER_BUDGET = (
    f"it took more than {BUDGET_SECONDS} s of CPU time, and {1000 * SECONDS_PER_TOKEN:g} ms for each token. "
    "An ambiguous rule, or text that is matched one character at a time, is the usual cause."
)
_QUICK_THREADS = 2


class Accounts:
    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(_QUICK_THREADS, "grammars")
        self._slow = ThreadPoolExecutor(1, "slow-grammars")
        self._open: weakref.WeakValueDictionary[str, Account] = weakref.WeakValueDictionary()

    def of(self, request_id: str, *, starts_slow: bool) -> "Account":
        """An account lasts for as long as any of the request's choices holds it."""
        return self._open.setdefault(request_id, Account(self._quick, self._slow, starts_slow))


class Account:
    def __init__(self, quick: ThreadPoolExecutor, slow: ThreadPoolExecutor, is_slow: bool) -> None:
        self.is_slow = is_slow
        self.is_spent = False
        self._threads = {False: quick, True: slow}
        self._seconds_left: float = BUDGET_SECONDS
        # The first job has been submitted to a thread.
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.Lock()

    def earn(self, tokens: int) -> None:
        with self._lock:
            self._seconds_left += SECONDS_PER_TOKEN * tokens

    @contextlib.contextmanager
    def charging(self) -> Iterator[None]:
        """Charges this thread's CPU time, so a busy machine spends nobody's budget."""
        began = time.thread_time()
        try:
            yield
        finally:
            with self._lock:
                self._seconds_left -= time.thread_time() - began
                self.is_spent |= self._seconds_left < 0

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queues a job, which must itself check `is_spent` before it does any work."""
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if len(self._jobs) == 1:
                self._threads[self.is_slow].submit(self._run_first)
        return future

    def _run_first(self) -> None:
        job, future = self._jobs[0]
        began = time.thread_time()
        if future.set_running_or_notify_cancel():
            try:
                with self.charging():
                    result = job()
            except BaseException as error:  # A panic in llguidance is not an `Exception`.
                future.set_exception(error)
            else:
                future.set_result(result)
            self.is_slow = time.thread_time() - began > SECONDS_PER_TOKEN
        with self._lock:
            self._jobs.popleft()
            if self._jobs:
                self._threads[self.is_slow].submit(self._run_first)
