"""A rank reads its KV heads with NIXL from the CTX ranks that hold them."""

import base64
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from nixl import _bindings as nixl

from disagg_core.wire import Peer, Pool, Region
from disagg_worker.kernels.kv_cache import KVCache
from disagg_worker.plan import MAIN
from disagg_worker.transfer.interface import Ended, RemoteRead
from disagg_worker.transfer.transport import choose_transport, ucx_variables

log = logging.getLogger(__name__)

_SEGMENTS = {"cpu": nixl.DRAM_SEG, "cuda": nixl.VRAM_SEG}
# The pause between polls grows from the first value to the second while no new read is posted.
_POLL_SECONDS = (0.0002, 0.01)
_IDLE_PEER_SECONDS = 60
_PROBE_SECONDS = 0.5


@dataclass
class _Connection:
    url: str
    agents: dict[int, bytes] = field(default_factory=dict)
    """The key is the peer's rank."""
    last_used: float = 0.0
    reads: int = 0
    stale: bool = False


@dataclass
class _Read:
    job: RemoteRead
    handles: list[int] = field(default_factory=list)
    """These handles are in flight, at most one for each of the peer's ranks."""
    error: str | None = None


class NixlReads:
    """One thread owns the NIXL agent, which has no lock and can block for a whole copy in posting a read."""

    def __init__(self, incarnation: str, rank: int, caches: list[KVCache], wake: Callable[[], None]) -> None:
        blocks = caches[MAIN].data
        self.transport = choose_transport(os.environ, blocks.is_cuda)
        os.environ.update(ucx_variables(os.environ, self.transport, blocks.is_cuda))
        # The Python wrapper's progress thread spins a whole core, so the agent comes from the bindings.
        # The thread is needed: without it, a read from an idle CTX never finishes.
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = 100_000
        self._agent = nixl.nixlAgent(f"{incarnation}/{rank}", config)
        self._agent.createBackend("UCX", {})
        memory: Any = blocks.device.type
        index = blocks.device.index or 0
        spans = [
            (cache.data.data_ptr(), cache.data.nbytes, index, "") for cache in caches if cache.data.nbytes
        ]
        self._agent.registerMem(nixl.nixlRegDList(_SEGMENTS[memory], spans), [])
        metadata = base64.b64encode(self._agent.getLocalMD()).decode()
        main, *bounded = (
            Region(cache.data.data_ptr(), cache.group.heads.start, len(cache.group.heads)) for cache in caches
        )
        self.pool = Pool(metadata, memory, index, main.address, main.first_head, main.heads, *bounded)
        self._rank = rank
        self._head_bytes = [cache.data.shape[2] for cache in caches]
        self._busy_since = 0.0
        self._last_probe = 0.0
        self._wake = wake
        self._jobs: queue.SimpleQueue[tuple[int, RemoteRead]] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[Ended] = queue.SimpleQueue()
        self._wanted: set[int] = set()
        self._posted: dict[int, _Read] = {}
        self._connections: dict[str, _Connection] = {}
        threading.Thread(target=self._run, name="nixl", daemon=True).start()

    def start(self, transfer_id: int, job: RemoteRead) -> None:
        self._wanted.add(transfer_id)
        self._jobs.put((transfer_id, job))

    def poll(self) -> list[Ended]:
        return [self._ended.get() for _ in range(self._ended.qsize())]

    def abandon(self, transfer_id: int) -> None:
        """Skips a read that has not been posted yet. A posted read cannot be stopped."""
        self._wanted.discard(transfer_id)

    def _run(self) -> None:
        try:
            if self.pool.memory == "cuda":
                torch.cuda.set_device(self.pool.device_index)
            pause, longest = _POLL_SECONDS
            while True:
                with contextlib.suppress(queue.Empty):
                    self._post(*self._jobs.get(timeout=pause if self._posted else _PROBE_SECONDS))
                    pause = _POLL_SECONDS[0]
                pause = min(pause * 1.1, longest)
                for transfer_id in list(self._posted):
                    self._check(transfer_id)
                self._probe_idle_peers()
                self._disconnect_unused()
        except BaseException:
            log.exception("The NIXL thread failed, and no read can end without it.")
            os._exit(1)

    def _post(self, transfer_id: int, job: RemoteRead) -> None:
        if transfer_id not in self._wanted:
            self._report(Ended(transfer_id, "abandoned"))
            return
        read = _Read(job)
        connection = self._connection(job.peer)
        connection.reads += 1
        try:
            sources = [
                (self._agent_of(connection, job, rank), rank, heads) for rank, heads in self._sources(job)
            ]
            if not self._posted:
                self._busy_since = time.monotonic()
            for agent, rank, heads in sources:
                local, remote = self._descriptors(job, job.pools[rank], heads)
                read.handles.append(self._agent.createXferReq(nixl.NIXL_READ, local, remote, agent, "", []))
                try:
                    self._agent.postXferReq(read.handles[-1], "")
                except Exception:
                    self._release(read, read.handles[-1])
                    raise
        except Exception as error:  # NIXL's errors share no base class
            read.error = _describe(error)
        self._posted[transfer_id] = read

    def _check(self, transfer_id: int) -> None:
        """A read that has failed from one rank may still be writing from another."""
        read = self._posted[transfer_id]
        for handle in list(read.handles):
            try:
                if (status := self._agent.getXferStatus(handle)) == nixl.NIXL_IN_PROG:
                    continue
                read.error = read.error or (None if status == nixl.NIXL_SUCCESS else str(status))
            except Exception as error:
                # A read from a dead peer raises, and one from a frozen peer stays in progress.
                read.error = _describe(error)
            self._release(read, handle)
        if not read.handles:
            self._end(transfer_id)

    def _release(self, read: _Read, handle: int) -> None:
        read.handles.remove(handle)
        with contextlib.suppress(Exception):
            self._agent.releaseXferReq(handle)

    def _end(self, transfer_id: int) -> None:
        read = self._posted.pop(transfer_id)
        now = time.monotonic()
        job = read.job
        connection = self._connection(job.peer)
        connection.reads -= 1
        connection.last_used = now
        seconds = now - self._busy_since
        self._busy_since = now
        if read.error:
            connection.stale = True
            self._report(Ended(transfer_id, read.error))
        else:
            bytes_read = len(job.local) * self.pool.regions[job.group].heads * self._head_bytes[job.group]
            blocks = len(job.local) if job.group == MAIN else 0
            self._report(Ended(transfer_id, None, blocks, bytes_read, seconds))

    def _report(self, ended: Ended) -> None:
        self._wanted.discard(ended.id)
        self._ended.put(ended)
        self._wake()

    def _connection(self, peer: Peer) -> _Connection:
        if peer.incarnation not in self._connections:
            for connection in self._connections.values():
                # A connection to the same URL is to an earlier incarnation.
                connection.stale |= connection.url == peer.url
            self._connections[peer.incarnation] = _Connection(peer.url)
        return self._connections[peer.incarnation]

    def _agent_of(self, connection: _Connection, job: RemoteRead, rank: int) -> bytes:
        if rank not in connection.agents:
            connection.agents[rank] = self._agent.loadRemoteMD(base64.b64decode(job.pools[rank].agent))
        return connection.agents[rank]

    def _probe_idle_peers(self) -> None:
        """Probes each idle peer, because NIXL reports a peer's death only when something is sent to it.

        Until we disconnect, that peer's pool stays mapped here, and its successor lacks the memory.
        """
        now = time.monotonic()
        if now - self._last_probe < _PROBE_SECONDS:
            return
        self._last_probe = now
        self._agent.getNotifs({})  # NIXL keeps our peers' probes until they are taken
        for connection in self._connections.values():
            if connection.reads or connection.stale:
                continue
            try:
                for agent in connection.agents.values():
                    self._agent.genNotif(agent, "")
            except Exception:  # NIXL's errors share no base class
                connection.stale = True

    def _disconnect_unused(self) -> None:
        """Disconnects stale peers, and on a CPU idle ones too.

        A GPU keeps an idle peer, because once its pool is closed, UCX opens it anew for every read.
        """
        idle_since = time.monotonic() - _IDLE_PEER_SECONDS
        for incarnation, connection in list(self._connections.items()):
            expired = self.pool.memory == "cpu" and connection.last_used < idle_since
            if not connection.reads and (connection.stale or expired):
                for agent in self._connections.pop(incarnation).agents.values():
                    with contextlib.suppress(nixl.nixlNotFoundError):  # NIXL forgets a dead peer by itself
                        self._agent.invalidateRemoteMD(agent)

    def _sources(self, job: RemoteRead) -> Iterator[tuple[int, range]]:
        """Yields each CTX rank and the heads to read from it. Our ranks spread over a head's replicas."""
        own = self.pool.regions[job.group]
        theirs = [pool.regions[job.group] for pool in job.pools]
        head = own.first_head
        end = own.first_head + own.heads
        while head < end:
            holders = [rank for rank, each in enumerate(theirs) if 0 <= head - each.first_head < each.heads]
            rank = holders[self._rank % len(holders)]
            stop = min(end, theirs[rank].first_head + theirs[rank].heads)
            yield rank, range(head, stop)
            head = stop

    def _descriptors(self, job: RemoteRead, source: Pool, heads: range) -> list[Any]:
        """Returns the local and remote descriptors.

        Runs contiguous in both pools are merged, which is faster.
        """
        pools = (self.pool, source)
        head_bytes = self._head_bytes[job.group]
        size = len(heads) * head_bytes
        regions = [pool.regions[job.group] for pool in pools]
        local, remote = (
            region.address + (np.array(blocks) * region.heads + heads.start - region.first_head) * head_bytes
            for region, blocks in zip(regions, (job.local, job.remote), strict=True)
        )
        starts = np.flatnonzero(np.r_[True, (np.diff(local) != size) | (np.diff(remote) != size)])
        sizes = np.diff(np.r_[starts, len(local)]) * size
        lists = []
        for pool, addresses in zip(pools, (local, remote), strict=True):
            rows = np.column_stack([addresses[starts], sizes, np.full_like(sizes, pool.device_index)])
            lists.append(nixl.nixlXferDList(_SEGMENTS[pool.memory], rows.astype(np.uint64)))
        return lists


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
