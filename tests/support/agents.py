"""A rank's pool and NIXL agent on the stand-in driver, with no engine, in a process of its own."""

import multiprocessing
import threading

import torch
from null_cuda import snapshot

from disagg_core.wire import Peer
from disagg_worker.kernels.kv_cache import KVCache, KVGroup
from disagg_worker.transfer import nixl_reads
from disagg_worker.transfer.block_io import BlockIO
from disagg_worker.transfer.interface import RemoteRead
from disagg_worker.transfer.nixl_reads import NixlReads

_ANSWER_SECONDS = 180


class _Rank:
    def __init__(self, name, gpu, layers, blocks):
        nixl_reads._IDLE_PEER_SECONDS = 0  # so that each pause between reads counts as a long one
        torch.cuda.set_device(gpu)
        group = KVGroup(layers=tuple(range(layers)), heads=range(8), head_size=128, dtype=torch.bfloat16)
        cache = KVCache.allocate(group, blocks, 16, torch.device("cuda", gpu))
        self._block_bytes = cache.data[0].nbytes
        self._blocks = BlockIO(cache)
        self._ended = threading.Semaphore(0)
        self._reads = NixlReads(name, 0, [cache], self._ended.release)

    def pool(self):
        return self._reads.pool

    def counters(self):
        return snapshot()

    def fill(self, blocks):
        """Every byte of a block gets the block's number."""
        for block in blocks:
            self._blocks.write(block, bytes([block]) * self._block_bytes)

    def contents(self, blocks):
        """Returns each block's one byte, or None for a block whose bytes differ."""
        read = map(self._blocks.read, blocks)
        return [data[0] if data.count(data[0]) == len(data) else None for data in read]

    def read(self, pool, remote, local):
        self._reads.start(0, RemoteRead(Peer("ctx", "", "ctx"), [pool], remote, local))
        self._ended.acquire()
        [ended] = self._reads.poll()
        return ended


def _serve(pipe, *arguments):
    rank = _Rank(*arguments)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(rank, method)(*arguments))


class Agent:
    """The process has this one's environment. Its blocks have an 8B model's heads, and `layers` layers."""

    def __init__(self, name, gpu, layers, blocks):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, gpu, layers, blocks))
        self._process.start()
        theirs.close()

    def call(self, method, *arguments):
        self._pipe.send((method, arguments))
        assert self._pipe.poll(_ANSWER_SECONDS), f"{method} did not return"
        return self._pipe.recv()

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._pipe.close()
