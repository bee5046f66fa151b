"""`Store` makes a connector out of three blocking calls: `has`, `get` and `put`."""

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
        self._loading = ThreadPoolExecutor(1, "loads")
        self._saving = ThreadPoolExecutor(1, "saves")
        # These keys were at or after a miss in a load, so they are saved again even if `has` finds them.
        self._doubted: set[str] = set()
        self._finished: queue.SimpleQueue[Finished] = queue.SimpleQueue()

    @abstractmethod
    def has(self, key: str) -> bool: ...

    @abstractmethod
    def get(self, key: str) -> Buffer | None:
        """Returns the key's block, or None for a miss."""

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
        """Does nothing, because the request's loads and saves stop when their next block is refused."""

    def _doubt(self, keys: Sequence[str]) -> None:
        """Marks keys to be saved again, because one unreadable entry suggests that the next ones are too."""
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
