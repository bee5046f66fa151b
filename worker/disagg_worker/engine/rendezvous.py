"""A rank joins the others' process group here, for the model's collectives."""

import os
import threading
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from disagg_core.wire import HEARTBEAT_SECONDS
from disagg_worker.engine.channel import Channel
from disagg_worker.engine.messages import Heartbeat, RankConfig
from disagg_worker.model.shard import Shard

_NO_TIMEOUT = timedelta(days=20)  # The front keeps the deadlines, and a download has none.


def join(rank_config: RankConfig, ranks: int, device: torch.device, channel: Channel) -> Shard:
    shard = Shard(rank_config.rank, ranks)

    def beat() -> None:
        while True:
            channel.send(Heartbeat(shard.collectives))
            time.sleep(HEARTBEAT_SECONDS)

    if ranks > 1:
        threading.Thread(target=beat, name="heartbeat", daemon=True).start()
        rendezvous = rank_config.rendezvous
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, _interface_with(rendezvous.own_host))
        store = dist.TCPStore(  # type: ignore[attr-defined]
            rendezvous.host,
            rendezvous.port,
            ranks,
            rank_config.rank == 0,
            _NO_TIMEOUT,
            master_listen_fd=rank_config.store,
        )
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank_config.rank, world_size=ranks, timeout=_NO_TIMEOUT
        )
    return shard


def _interface_with(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, entries in interfaces if any(entry.address == address for entry in entries))
