"""A rank that the fork server started is given the same interface as a child process."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from typing import Self

from disagg_core.settings import FORK_SERVER
from disagg_worker.engine.messages import RankConfig


class ForkedRank:
    def __init__(self, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.pid = pid
        self._exit_code = asyncio.create_task(_read_exit_code(reader, writer))

    @classmethod
    async def start(cls, config: RankConfig) -> Self | None:
        """Returns None if there is no fork server, or it has gone."""
        if FORK_SERVER not in os.environ:
            return None
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        with contextlib.suppress(ConnectionError):
            with theirs, socket.socket(fileno=os.dup(int(os.environ[FORK_SERVER]))) as requests:
                socket.send_fds(requests, [b"."], [theirs.fileno(), *config.descriptors])
            writer.write(json.dumps([config.model_dump(), dict(os.environ)]).encode() + b"\n")
            if pid := await reader.readline():
                return cls(int(pid), reader, writer)
        writer.close()
        return None

    async def wait(self) -> int:
        return await asyncio.shield(self._exit_code)

    def send_signal(self, number: int) -> None:
        if not self._exit_code.done():
            os.kill(self.pid, number)


async def _read_exit_code(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> int:
    with contextlib.closing(writer):
        return int(await reader.readline() or -signal.SIGKILL)
