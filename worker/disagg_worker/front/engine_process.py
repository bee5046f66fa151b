"""The front's handle on its engine process."""

import asyncio
import contextlib
import pickle
import signal
import socket
from collections.abc import AsyncIterator
from typing import Self

from disagg_core import process
from disagg_worker.engine.messages import HEADER, Command, Update, frame

_DUMP_SECONDS = 0.3


class EngineProcess:
    def __init__(
        self, child: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._child, self._reader, self._writer = child, reader, writer
        self.pid = child.pid

    @classmethod
    async def start(cls, incarnation: str) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            child = await asyncio.create_subprocess_exec(
                *process.module_command("disagg_worker.engine"),
                str(theirs.fileno()),
                incarnation,
                pass_fds=[theirs.fileno()],
                env=process.child_environment({}),
            )
        return cls(child, *await asyncio.open_connection(sock=ours))

    def send(self, command: Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(command))

    async def updates(self) -> AsyncIterator[Update]:
        """Ends when the engine does."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                header = await self._reader.readexactly(HEADER.size)
                yield pickle.loads(await self._reader.readexactly(*HEADER.unpack(header)))

    async def wait(self) -> int:
        return await self._child.wait()

    async def dump_stacks(self) -> None:
        """To the worker's log. A stopped process has to run again for that."""
        self._signal(signal.SIGUSR1)
        self._signal(signal.SIGCONT)
        await asyncio.sleep(_DUMP_SECONDS)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._child.send_signal(number)
