"""The front's handle on its ranks' processes."""

import asyncio
import contextlib
import ctypes
import os
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator
from typing import NamedTuple, Self

from disagg_core import process
from disagg_worker.engine.messages import HEADER, Command, RankConfig, Update, frame

_DUMP_SECONDS = 0.3

# Weights and KV are read whole in each step, and a CPU spends about a tenth less time on that in huge pages.
_HUGE_PAGES = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}


class _Rank(NamedTuple):
    child: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class EngineProcesses:
    def __init__(self, ranks: list[_Rank]) -> None:
        self._ranks = ranks
        self.pids = [rank.child.pid for rank in ranks]

    @classmethod
    async def start(cls, incarnation: str, count: int) -> Self:
        with contextlib.ExitStack() as inherited:

            def share(end: socket.socket) -> int:
                return inherited.enter_context(end).fileno()

            links, ranks = [[*map(share, socket.socketpair())] for _ in range(1, count)], []
            store = socket.create_server(("127.0.0.1", 0)) if links else None
            for rank in range(count):
                ours, theirs = socket.socketpair()
                rank_config = RankConfig(
                    rank=rank,
                    incarnation=incarnation,
                    front=share(theirs),
                    links=[links[rank - 1][1]] if rank else [link[0] for link in links],
                    store=share(store) if store and not rank else None,
                    store_port=store.getsockname()[1] if store else 0,
                )
                child = await asyncio.create_subprocess_exec(
                    *process.module_command("disagg_worker.engine"),
                    rank_config.model_dump_json(),
                    pass_fds=[
                        rank_config.front,
                        *rank_config.links,
                        *([rank_config.store] if rank_config.store else []),
                    ],
                    env=process.child_environment(_HUGE_PAGES),
                )
                ranks.append(_Rank(child, *await asyncio.open_connection(sock=ours)))
        return cls(ranks)

    def send(self, command: Command) -> None:
        if not (writer := self._ranks[0].writer).is_closing():
            writer.write(frame(command))

    async def updates(self, rank: int) -> AsyncIterator[Update]:
        """Ends when the rank does."""
        reader = self._ranks[rank].reader
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                header = await reader.readexactly(HEADER.size)
                yield pickle.loads(await reader.readexactly(*HEADER.unpack(header)))

    async def wait(self, rank: int) -> int:
        return await self._ranks[rank].child.wait()

    async def dump_stacks(self) -> None:
        """To the worker's log, a rank at a time. A stopped process has to run again for that."""
        for rank in self._ranks:
            _signal_main_thread(rank, signal.SIGUSR1)
            _signal(rank, signal.SIGCONT)
            await asyncio.sleep(_DUMP_SECONDS / len(self._ranks))

    def kill(self) -> None:
        for rank in self._ranks:
            _signal(rank, signal.SIGKILL)


def _signal(rank: _Rank, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        rank.child.send_signal(number)


def _signal_main_thread(rank: _Rank, number: int) -> None:
    """Any thread of a stopped process may take a signal, and would read the loop's stack as it changes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).tgkill(rank.child.pid, rank.child.pid, number)
    else:
        _signal(rank, number)
