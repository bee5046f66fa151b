"""Each worker on this machine has a place: a port, and a share of the cores, memory and GPUs."""

import itertools
import socket
from typing import NamedTuple

from disagg_cli.local.ports import reserve_port
from disagg_core.spec import Spec

MOST_SCALED_WORKERS = 64


class Place(NamedTuple):
    holder: socket.socket
    first_rank: int
    all_ranks: int

    @property
    def port(self) -> int:
        return int(self.holder.getsockname()[1])


def places_for(spec: Spec) -> list[Place]:
    """With fixed counts, CTX's places come first. With `autoscale`, each of `maxWorkers` fits either role."""
    ctx = spec.ctx.tensor_parallel
    gen = spec.gen.tensor_parallel
    if spec.autoscale:
        ranks = [max(ctx, gen)] * spec.autoscale.max_workers
    else:
        ranks = [ctx] * spec.initial_replicas("ctx") + [gen] * spec.initial_replicas("gen")
    return [Place(reserve_port(), first, sum(ranks)) for first in itertools.accumulate(ranks[:-1], initial=0)]
