"""The processes of one pod's ranks, as their front or agent holds them."""

import asyncio
import contextlib
import ctypes
import pickle
import signal
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from disagg_core import process
from disagg_worker.engine.messages import HEADER, Command, Exited, RankConfig, Rendezvous, Update, frame
from disagg_worker.front.forked import ForkedRank
from disagg_worker.front.memory import oom_kills

_DUMP_SECONDS = 0.3


class _Rank(NamedTuple):
    child: asyncio.subprocess.Process | ForkedRank
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class EngineProcesses:
    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}

    @property
    def pids(self) -> list[int]:
        return [rank.child.pid for rank in self._ranks.values()]

    async def lead(self, incarnation: str, count: int, remote: Sequence[socket.socket] = ()) -> Rendezvous:
        """Starts ranks from 0. `remote` has a link to each rank in another pod, which rank 0 takes over."""
        with contextlib.ExitStack() as inherited:
            pairs = [[*map(inherited.enter_context, socket.socketpair())] for _ in range(1, count)]
            links = [*(pair[0] for pair in pairs), *map(inherited.enter_context, remote)]
            host = remote[0].getsockname()[0] if remote else "127.0.0.1"
            family = remote[0].family if remote else socket.AF_INET
            store = inherited.enter_context(socket.create_server((host, 0), family=family)) if links else None
            meeting = Rendezvous(host=host, port=store.getsockname()[1] if store else 0, own_host=host)
            await self._start(0, incarnation, meeting, links, store)
            for rank, pair in enumerate(pairs, 1):
                await self._start(rank, incarnation, meeting, [pair[1]])
        return meeting

    async def follow(self, incarnation: str, store_port: int, links: dict[int, socket.socket]) -> None:
        """Starts a rank for each link to rank 0."""
        for rank, link in links.items():
            meeting = Rendezvous(host=link.getpeername()[0], port=store_port, own_host=link.getsockname()[0])
            await self._start(rank, incarnation, meeting, [link])

    async def _start(
        self,
        rank: int,
        incarnation: str,
        meeting: Rendezvous,
        links: list[socket.socket],
        store: socket.socket | None = None,
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            rank_config = RankConfig(
                rank=rank,
                incarnation=incarnation,
                front=theirs.fileno(),
                links=[link.fileno() for link in links],
                store=store.fileno() if store else None,
                rendezvous=meeting,
            )
            child = await ForkedRank.start(rank_config) or await asyncio.create_subprocess_exec(
                *process.module_command("disagg_worker.engine"),
                rank_config.model_dump_json(),
                pass_fds=rank_config.descriptors,
                env=process.child_environment(process.huge_pages()),
            )
        self._ranks[rank] = _Rank(child, *await asyncio.open_connection(sock=ours))

    def send(self, command: Command) -> None:
        if not (writer := self._ranks[0].writer).is_closing():
            writer.write(frame(command))

    async def updates(self, rank: int) -> AsyncIterator[Update]:
        """The last one says how the rank has exited."""
        child, reader, writer = self._ranks[rank]
        earlier_kills = oom_kills()
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                header = await reader.readexactly(HEADER.size)
                yield pickle.loads(await reader.readexactly(*HEADER.unpack(header)))
        yield Exited(await child.wait(), out_of_memory=oom_kills() > earlier_kills)

    async def dump_stacks(self) -> None:
        """To the worker's log, a rank at a time. A stopped process has to run again for that."""
        for rank in self._ranks.values():
            _signal_main_thread(rank, signal.SIGUSR1)
            _signal(rank, signal.SIGCONT)
            await asyncio.sleep(_DUMP_SECONDS / len(self._ranks))

    def kill(self) -> None:
        for rank in self._ranks.values():
            _signal(rank, signal.SIGKILL)

    async def end(self) -> None:
        """Returns once the ranks are gone, and with them their hold on the GPUs."""
        self.kill()
        for rank in self._ranks.values():
            await rank.child.wait()


def _signal(rank: _Rank, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        rank.child.send_signal(number)


def _signal_main_thread(rank: _Rank, number: int) -> None:
    """Any thread of a stopped process may take a signal, and would read the loop's stack as it changes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).tgkill(rank.child.pid, rank.child.pid, number)
    else:
        _signal(rank, number)
