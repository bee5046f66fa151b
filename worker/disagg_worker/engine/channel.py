"""The engine's end of the socket to its front."""

import contextlib
import os
import pickle
import queue
import socket
import threading

from disagg_worker.engine.messages import HEADER, Command, Update, frame


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, name="channel", daemon=True).start()

    def send(self, update: Update) -> None:
        try:
            with self._sending:
                self._socket.sendall(frame(update))
        except ConnectionError:
            os._exit(0)  # the front has gone

    def wake(self) -> None:
        """Ends a `receive` early, from any thread."""
        self._inbox.put(None)

    def receive(self, timeout: float) -> list[Command]:
        """All that has arrived, after sleeping up to `timeout` if nothing has."""
        items = []
        with contextlib.suppress(queue.Empty):
            items.append(self._inbox.get(timeout=timeout))
        items += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [item for item in items if item is not None]

    def _read(self) -> None:
        try:
            stream = self._socket.makefile("rb")
            while header := stream.read(HEADER.size):
                self._inbox.put(pickle.loads(stream.read(*HEADER.unpack(header))))
        finally:
            os._exit(0)  # the front has gone
