"""A connector made of three blocking calls."""

import logging
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from disagg_worker.connectors.interface import Buffer, Finished, Load, Save

log = logging.getLogger(__name__)

_MOST_DOUBTED = 2**16


class Store(ABC):
    """Loads run on one thread and saves on another, so that a load never waits behind a save."""

    def __init__(self) -> None:
        self._loading, self._saving = ThreadPoolExecutor(1, "loads"), ThreadPoolExecutor(1, "saves")
        self._doubted: set[str] = set()  # the keys that came after a miss, in the last loads that had one
        self._finished: queue.SimpleQueue[Finished] = queue.SimpleQueue()

    @abstractmethod
    def has(self, key: str) -> bool: ...

    @abstractmethod
    def get(self, key: str) -> Buffer | None:
        """None for a miss."""

    @abstractmethod
    def put(self, key: str, data: bytes) -> None: ...

    def lookup(self, keys: Sequence[str]) -> int:
        return next((index for index, key in enumerate(keys) if not self.has(key)), len(keys))

    def start_load(self, load: Load) -> None:
        def work() -> None:
            for index, key in enumerate(load.keys):
                if (data := self.get(key)) is None:
                    self._doubt(load.keys[index:])
                    return
                if not load.write(index, data):
                    return

        self._loading.submit(self._run, load, work)

    def start_save(self, save: Save) -> None:
        def work() -> None:
            for index, key in enumerate(save.keys):
                if key in self._doubted or not self.has(key):
                    self._doubted.discard(key)
                    if (data := save.read(index)) is None:
                        return
                    self.put(key, data)

        self._saving.submit(self._run, save, work)

    def poll(self) -> list[Finished]:
        return [self._finished.get() for _ in range(self._finished.qsize())]

    def abort(self, request: str) -> None:  # noqa: B027
        """Nothing to do: its loads and saves stop at their next block, which is refused."""

    def _doubt(self, keys: Sequence[str]) -> None:
        """An entry that is listed and cannot be read seldom comes alone, so these are all saved again."""
        if len(self._doubted) > _MOST_DOUBTED:
            self._doubted.clear()
        self._doubted.update(keys)

    def _run(self, transfer: Load | Save, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            log.exception("A connector's %s failed.", type(transfer).__name__.lower())
            self._finished.put(Finished(transfer, f"{type(error).__name__}: {error}"))
        else:
            self._finished.put(Finished(transfer))
