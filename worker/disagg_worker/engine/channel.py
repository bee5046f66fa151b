"""A rank's sockets: one to its front, and one to each rank that it leads or follows. All feed one inbox."""

import contextlib
import os
import pickle
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any

from disagg_worker.engine.messages import HEADER, RankConfig, Update, frame


class Channel:
    def __init__(self, rank_config: RankConfig) -> None:
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._sending = threading.Lock()
        self._front = self._open(rank_config.front, _exit)
        self._links = [
            self._open(link, lambda: None) for link in rank_config.links
        ]  # the front sees who has gone

    def send(self, update: Update) -> None:
        try:
            with self._sending:
                self._front.sendall(frame(update))
        except ConnectionError:
            _exit()

    def tell_ranks(self, message: object) -> None:
        """From rank 0 to all others, or from another to rank 0."""
        data = frame(message) if self._links else b""
        for link in self._links:
            with contextlib.suppress(ConnectionError):
                link.sendall(data)

    def wake(self) -> None:
        """Ends a `receive` early, from any thread."""
        self._inbox.put(None)

    def receive(self, timeout: float) -> list[Any]:
        """All that has arrived, after sleeping up to `timeout` if nothing has."""
        items = []
        with contextlib.suppress(queue.Empty):
            items.append(self._inbox.get(timeout=timeout))
        items += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [item for item in items if item is not None]

    def _open(self, descriptor: int, on_end: Callable[[], None]) -> socket.socket:
        def read() -> None:
            try:
                with (
                    contextlib.suppress(ConnectionError, pickle.UnpicklingError),
                    end.makefile("rb") as stream,
                ):
                    while header := stream.read(HEADER.size):
                        self._inbox.put(pickle.loads(stream.read(*HEADER.unpack(header))))
            finally:
                on_end()

        end = socket.socket(fileno=descriptor)
        threading.Thread(target=read, name="channel", daemon=True).start()
        return end


def _exit() -> None:
    os._exit(0)  # the front has gone
