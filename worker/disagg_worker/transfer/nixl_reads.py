"""NIXL READs from a CTX's pool into ours."""

import base64
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from nixl import _bindings as nixl

from disagg_core.wire import Peer, Pool
from disagg_worker.transfer.interface import Ended, RemoteRead

log = logging.getLogger(__name__)

_SEGMENTS = {"cpu": nixl.DRAM_SEG, "cuda": nixl.VRAM_SEG}
_POLL_SECONDS = (0.0002, 0.01)  # from a fresh read to one that is stuck
_IDLE_PEER_SECONDS = 60


@dataclass
class _Connection:
    agent: bytes
    url: str
    last_used: float = 0.0
    reads: int = 0
    stale: bool = False


class NixlReads:
    """Owns the agent, on one thread: it has no lock, and posting a read can block for the whole copy."""

    def __init__(self, incarnation: str, blocks: torch.Tensor, wake: Callable[[], None]) -> None:
        # The Python wrapper's progress thread spins a whole core, so the agent comes from the bindings.
        # The thread is needed: without it, a read from an idle CTX never finishes.
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = 100_000
        self._agent = nixl.nixlAgent(incarnation, config)
        self._agent.createBackend("UCX", {})
        memory: Any = blocks.device.type
        index = blocks.device.index or 0
        region = (blocks.data_ptr(), blocks.nbytes, index, "")
        self._agent.registerMem(nixl.nixlRegDList(_SEGMENTS[memory], [region]), [])
        metadata = base64.b64encode(self._agent.getLocalMD()).decode()
        self.pool = Pool(metadata, memory, index, blocks.data_ptr(), len(blocks))
        self._block_bytes = blocks[0].nbytes
        self._wake = wake
        self._jobs: queue.SimpleQueue[tuple[int, RemoteRead]] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[Ended] = queue.SimpleQueue()
        self._wanted: set[int] = set()
        self._posted: dict[int, tuple[int, RemoteRead]] = {}
        self._connections: dict[str, _Connection] = {}
        threading.Thread(target=self._run, name="nixl", daemon=True).start()

    def start(self, transfer_id: int, job: RemoteRead) -> None:
        self._wanted.add(transfer_id)
        self._jobs.put((transfer_id, job))

    def poll(self) -> list[Ended]:
        return [self._ended.get() for _ in range(self._ended.qsize())]

    def abandon(self, transfer_id: int) -> None:
        """Spares a read that is not posted yet. One that is cannot be stopped."""
        self._wanted.discard(transfer_id)

    def _run(self) -> None:
        try:
            if self.pool.memory == "cuda":
                torch.cuda.set_device(self.pool.device_index)
            pause, longest = _POLL_SECONDS
            while True:
                with contextlib.suppress(queue.Empty):
                    self._post(*self._jobs.get(timeout=pause if self._posted else 1))
                    pause = _POLL_SECONDS[0]
                pause = min(pause * 1.1, longest)
                for transfer_id in list(self._posted):
                    self._check(transfer_id)
                self._disconnect_unused()
        except BaseException:
            log.exception("The NIXL thread failed, and no read can end without it.")
            os._exit(1)

    def _post(self, transfer_id: int, job: RemoteRead) -> None:
        if transfer_id not in self._wanted:
            self._report(Ended(transfer_id, "abandoned"))
            return
        try:
            connection = self._connect(job)
            local, remote = self._descriptors(job)
            handle = self._agent.createXferReq(nixl.NIXL_READ, local, remote, connection.agent, "", [])
        except Exception as error:  # NIXL's errors share no base class
            self._mark_stale(job.peer)
            self._report(Ended(transfer_id, _describe(error)))
            return
        connection.reads += 1
        self._posted[transfer_id] = (handle, job)
        try:
            self._agent.postXferReq(handle, "")
        except Exception as error:
            self._end(transfer_id, _describe(error))

    def _check(self, transfer_id: int) -> None:
        try:
            status = self._agent.getXferStatus(self._posted[transfer_id][0])
        except Exception as error:  # a peer that died raises; one that is frozen stays in progress
            self._end(transfer_id, _describe(error))
        else:
            if status != nixl.NIXL_IN_PROG:
                self._end(transfer_id, None if status == nixl.NIXL_SUCCESS else str(status))

    def _end(self, transfer_id: int, error: str | None) -> None:
        handle, job = self._posted.pop(transfer_id)
        with contextlib.suppress(Exception):
            self._agent.releaseXferReq(handle)
        connection = self._connections[job.peer.incarnation]
        connection.reads -= 1
        connection.last_used = time.monotonic()
        if error:
            self._mark_stale(job.peer)
        self._report(Ended(transfer_id, error, 0 if error else len(job.local) * self._block_bytes))

    def _report(self, ended: Ended) -> None:
        self._wanted.discard(ended.id)
        self._ended.put(ended)
        self._wake()

    def _connect(self, job: RemoteRead) -> _Connection:
        if job.peer.incarnation not in self._connections:
            for connection in self._connections.values():
                connection.stale |= connection.url == job.peer.url  # an earlier incarnation
            agent = self._agent.loadRemoteMD(base64.b64decode(job.pool.agent))
            self._connections[job.peer.incarnation] = _Connection(agent, job.peer.url)
        return self._connections[job.peer.incarnation]

    def _mark_stale(self, peer: Peer) -> None:
        if connection := self._connections.get(peer.incarnation):
            connection.stale = True

    def _disconnect_unused(self) -> None:
        idle_since = time.monotonic() - _IDLE_PEER_SECONDS
        for incarnation, connection in list(self._connections.items()):
            if not connection.reads and (connection.stale or connection.last_used < idle_since):
                del self._connections[incarnation]
                with contextlib.suppress(nixl.nixlNotFoundError):  # NIXL forgets a dead peer by itself
                    self._agent.invalidateRemoteMD(connection.agent)

    def _descriptors(self, job: RemoteRead) -> list[Any]:
        """One piece for each run of blocks that is contiguous in both pools: large pieces are faster."""
        local, remote = np.array(job.local), np.array(job.remote)
        starts = np.flatnonzero(np.r_[True, (np.diff(local) != 1) | (np.diff(remote) != 1)])
        sizes = np.diff(np.r_[starts, len(local)]) * self._block_bytes
        lists = []
        for pool, blocks in ((self.pool, local), (job.pool, remote)):
            addresses = pool.address + blocks[starts] * self._block_bytes
            rows = np.column_stack([addresses, sizes, np.full_like(sizes, pool.device_index)])
            lists.append(nixl.nixlXferDList(_SEGMENTS[pool.memory], rows.astype(np.uint64)))
        return lists


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
