"""From settings to an engine that is warm and ready to serve."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from disagg_core.errors import WorkerError
from disagg_core.settings import WorkerSettings
from disagg_core.worker_status import FINGERPRINTED_TOKENIZER_FILES, Fault, Identity, LoadedModel, Progress
from disagg_worker.engine.channel import Channel
from disagg_worker.engine.grammars import Grammars
from disagg_worker.engine.loop import Engine
from disagg_worker.engine.messages import Joined, Loaded, Loading, Seat
from disagg_worker.engine.plugins import make_connector
from disagg_worker.engine.ranks import Follower, Leader, Rank
from disagg_worker.engine.rendezvous import join
from disagg_worker.engine.sizing import sized_executor
from disagg_worker.kernels.interface import KV_LAYOUT_VERSION
from disagg_worker.model import files
from disagg_worker.model.config import ModelConfig, read_config
from disagg_worker.model.device import Share, claim
from disagg_worker.model.transformer import Transformer
from disagg_worker.model.weights import RandomWeights, StoredWeights, Weights
from disagg_worker.scheduling.gate import Gate
from disagg_worker.scheduling.gated import GatedScheduler
from disagg_worker.scheduling.limits import Limits
from disagg_worker.scheduling.scheduler import Scheduler
from disagg_worker.transfer.guard import Guard

T = TypeVar("T")
_LONGEST_HUB_PAUSE_SECONDS = 32


def start(settings: WorkerSettings, seat: Seat, channel: Channel) -> Engine | Follower:
    def report(activity: str, done: int = 0, total: int = 0) -> None:
        channel.send(Loading(Progress(activity=activity, done=done, total=total)))

    share = claim(settings.device, settings.local_index + seat.rank, settings.local_ranks, settings.ranks)
    shard, wanted = join(seat, settings.ranks, share.device, channel), settings.kv_cache.connector
    if wanted:
        report("Starting the connector")
    connector = make_connector(wanted, settings.role) if wanted else None
    report("Fetching the config")
    folder = _from_hub(lambda: files.locate(settings.model), channel)
    config = read_config(folder, settings.model.max_length)
    shape, dtype = config.architecture, share.dtype(settings.model.dtype, config.stored_dtype)
    shard.check(shape, f"spec.{settings.role}.tensorParallel")
    weights = _weights(settings, folder, dtype, share, channel)
    model = Transformer(
        shape,
        weights,
        share.backend(),
        config.max_length,
        lambda n: report("Loading weights", n, shape.layers),
        shard,
    )
    report("Warming up")
    executor, limits = sized_executor(settings, config, model, share)
    own, pool = Rank(seat.rank, executor, None, None), None
    if settings.transfers:
        from disagg_worker.transfer.nixl_reads import NixlReads  # Linux only

        own.reads = reads = NixlReads(
            seat.incarnation, seat.rank, executor.blocks, model.kv_heads, channel.wake
        )
        pool = reads.pool
    if connector:
        own.guard = Guard(connector, executor.blocks, model.kv_heads, settings.peer_timeout, channel.wake)
    if seat.rank:
        channel.send(Joined(pool))
        return Follower(own, channel)
    report("Checking weights")
    loaded = _describe(settings, folder, config, model, weights.identity())
    grammars = Grammars(folder, shape.vocab_size, config.eos_tokens, channel.wake)
    if settings.role == "gen":
        grammars.warm_up()
    scheduler = _scheduler(settings, seat.incarnation, limits, executor.max_rows)
    fingerprint = loaded.identity.fingerprint
    engine = Engine(
        channel, scheduler, Leader(own, channel), grammars, fingerprint, wanted.name if wanted else None
    )
    engine.report()
    channel.send(Loaded(loaded, model.backend.name, folder))
    channel.send(Joined(pool))
    return engine


def _describe(
    settings: WorkerSettings, folder: Path, config: ModelConfig, model: Transformer, weights: str
) -> LoadedModel:
    tokenizer = [folder / name for name in FINGERPRINTED_TOKENIZER_FILES if (folder / name).exists()]
    identity = Identity(
        weights=weights,
        config=model.shape.digest(),
        tokenizer=f"{files.content_hash(tokenizer)}-{model.shape.vocab_size}",
        dtype=str(model.embedding.dtype).removeprefix("torch."),
        block_size=settings.block_size,
        kv_layout=KV_LAYOUT_VERSION,
    )
    return LoadedModel(
        name=settings.model.name,
        identity=identity,
        device=str(model.device),
        vocab_size=model.shape.vocab_size,
        max_length=config.max_length,
        eos_tokens=config.eos_tokens,
        defaults=config.defaults,
    )


def _scheduler(settings: WorkerSettings, incarnation: str, limits: Limits, most_rows: int) -> Scheduler:
    if not (wanted := settings.fill_gate):
        return Scheduler(settings.name, limits)
    if wanted.skip_context:
        limits = dataclasses.replace(limits, prefix_caching=False, connector=False)
    gate = Gate(settings.name, incarnation, wanted, most_rows)
    epoch = time.time() - time.monotonic()
    return GatedScheduler(settings.name, limits, gate, skip_context=wanted.skip_context, epoch=epoch)


def _from_hub(fetch: Callable[[], T], channel: Channel) -> T:
    """Waits out a hub that is down or refuses the token, and says so meanwhile."""
    pause = 1
    while True:
        try:
            return fetch()
        except WorkerError as error:
            if error.reason.incurable:
                raise
            fault = Fault(reason=error.reason, message=error.message)
            channel.send(Loading(Progress(activity="Waiting for the hub, and asking it again"), fault))
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_HUB_PAUSE_SECONDS)


def _weights(
    settings: WorkerSettings, folder: Path, dtype: torch.dtype, share: Share, channel: Channel
) -> Weights:
    if settings.model.random_weights:
        return RandomWeights(dtype, share.device)
    paths = _from_hub(
        lambda: files.weight_files(settings.model, folder, lambda progress: channel.send(Loading(progress))),
        channel,
    )
    return StoredWeights(paths, dtype, share.device)
