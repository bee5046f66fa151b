"""A 2,048-token prompt's KV between two processes, from scattered blocks to scattered blocks."""

import functools
import multiprocessing
import os
import random
import threading
from multiprocessing.connection import Connection

import torch

from benchmarks.pairs import compare, heading, processor, rate
from disagg_core.wire import Peer
from disagg_worker.kernels.kv_cache import KVCache, KVGroup
from disagg_worker.transfer.interface import RemoteRead
from disagg_worker.transfer.nixl_reads import NixlReads

BLOCKS, POOL = 2048 // 16, 1024
BLOCK_SHAPE = 3, 30, 2, 16, 64  # SmolLM2-135M's
BLOCKS_PER_READ = 91  # the engine's 32 MiB


def agent(name: str, wake) -> tuple[NixlReads, torch.Tensor]:
    blocks = torch.arange(POOL, dtype=torch.int16)[:, None].repeat(1, torch.Size(BLOCK_SHAPE).numel())
    blocks = blocks.view(POOL, *BLOCK_SHAPE)
    heads, layers, _, _, head_size = BLOCK_SHAPE
    group = KVGroup(
        layers=tuple(range(layers)), heads=range(heads), head_size=head_size, dtype=torch.bfloat16
    )
    return NixlReads(name, 0, [KVCache(group, blocks.flatten(2).view(torch.uint8))], wake), blocks


def context(pipe: Connection) -> None:
    reads, _blocks = agent("ctx", lambda: None)
    pipe.send(reads.pool)
    pipe.recv()
    os._exit(0)


def measure(name: str, transports: str) -> None:
    os.environ.update(UCX_NET_DEVICES="lo", UCX_TLS=transports)
    (pipe, theirs), ended, chance = multiprocessing.Pipe(), threading.Semaphore(0), random.Random(0)
    (child := multiprocessing.get_context("spawn").Process(target=context, args=(theirs,))).start()
    (reads, blocks), pool = agent("gen", ended.release), pipe.recv()

    def transfer(scattered: bool) -> float:
        remote, local = (chance.sample(range(POOL), BLOCKS) if scattered else [*range(BLOCKS)] for _ in "rl")
        size = BLOCKS_PER_READ if scattered else BLOCKS
        for first in (firsts := range(0, BLOCKS, size)):
            part = slice(first, first + size)
            reads.start(first, RemoteRead(Peer("ctx", "", "ctx"), [pool], remote[part], local[part]))
        for _ in firsts:
            ended.acquire()
        assert blocks[local, -1, -1, -1, -1, -1].tolist() == remote
        return sum(each.bytes for each in reads.poll()) / 1e9

    def repeated(scattered: bool) -> float:
        return sum(transfer(scattered) for _ in range(8))

    ours, whole = (rate(functools.partial(repeated, scattered)) for scattered in (True, False))
    compare(f"fragmented transfer, {name}", "GB/s", ours, "one contiguous read", whole)
    pipe.send(None)
    child.join()
    os._exit(0)  # NIXL's destructors can wait on a peer


if __name__ == "__main__":
    heading(processor())
    for case in (("shared memory", "all"), ("TCP", "tcp")):
        (run := multiprocessing.get_context("spawn").Process(target=measure, args=case)).start()
        run.join()
