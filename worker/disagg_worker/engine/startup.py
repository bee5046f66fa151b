"""From settings to an engine that is warm and ready to serve."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from disagg_core.errors import Reason, WorkerError
from disagg_core.settings import WorkerSettings
from disagg_core.wire import Sampling
from disagg_core.worker_status import TOKENIZER_FILES, Fault, Identity, LoadedModel, Progress
from disagg_worker.engine.channel import Channel
from disagg_worker.engine.grammars import Grammars
from disagg_worker.engine.loop import Engine
from disagg_worker.engine.messages import Joined, Loaded, Loading, Seat
from disagg_worker.engine.plugins import make_connector
from disagg_worker.engine.ranks import Follower, Leader, Rank, join
from disagg_worker.kernels.interface import KV_LAYOUT_VERSION
from disagg_worker.model import files
from disagg_worker.model.config import ModelConfig, read_config
from disagg_worker.model.device import Share, claim
from disagg_worker.model.executor import CudaGraphs, Executor
from disagg_worker.model.sampler import sample
from disagg_worker.model.transformer import Transformer
from disagg_worker.model.weights import RandomWeights, StoredWeights, Weights
from disagg_worker.scheduling.gate import Gate
from disagg_worker.scheduling.gated import GatedScheduler
from disagg_worker.scheduling.scheduler import Limits, Scheduler
from disagg_worker.transfer.guard import Guard

T = TypeVar("T")

_READ_BYTES = 32 * 2**20
_CPU_POOL_BYTES = 2 * 2**30  # a laptop has other uses for its memory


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
    executor, limits = _executor(settings, config, model, share)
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
    scheduler, fingerprint = _scheduler(settings, seat.incarnation, limits), loaded.identity.fingerprint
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
    tokenizer = [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]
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


def _scheduler(settings: WorkerSettings, incarnation: str, limits: Limits) -> Scheduler:
    if not (wanted := settings.fill_gate):
        return Scheduler(settings.name, limits)
    if wanted.skip_context:
        limits = dataclasses.replace(limits, prefix_caching=False, connector=False)
    gate = Gate(settings.name, incarnation, wanted, min(limits.max_batch_size, limits.max_batch_tokens))
    epoch = time.time() - time.monotonic()
    return GatedScheduler(settings.name, limits, gate, skip_context=wanted.skip_context, epoch=epoch)


def _from_hub(fetch: Callable[[], T], channel: Channel) -> T:
    """Waits out a hub that is down or refuses the token, and says so meanwhile."""
    for tries in itertools.count():
        try:
            return fetch()
        except WorkerError as error:
            if error.reason.incurable:
                raise
            fault = Fault(reason=error.reason, message=error.message)
            channel.send(Loading(Progress(activity="Waiting for the hub"), fault))
            time.sleep(2 ** min(tries, 5))
    raise AssertionError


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


def _executor(
    settings: WorkerSettings, config: ModelConfig, model: Transformer, share: Share
) -> tuple[Executor, Limits]:
    block_size, rows = settings.block_size, settings.max_batch_size
    tokens = settings.max_batch_tokens or (8192 if share.is_gpu else 512)
    # A trial with no pool compiles the kernels and, on a GPU, shows what the largest step takes.
    Executor(model, 0, block_size, rows, tokens).warm_up(tokens if share.is_gpu else 2)
    if settings.role == "gen":
        draws = min(tokens, rows * (1 + settings.speculative_tokens)) if share.is_gpu else 1
        logits = model.embedding.new_zeros(draws, config.architecture.vocab_size)
        sample(logits, [Sampling(temperature=1, top_p=0.5, logprobs=1)] * len(logits), [0] * len(logits))
    block_bytes = model.new_cache(1, block_size).nbytes
    blocks = model.shard.least(_pool_blocks(settings, config.max_length, block_bytes, share), share.device)
    capture = CudaGraphs() if share.is_gpu and settings.role == "gen" else None
    limits = Limits(
        blocks=blocks,
        block_size=block_size,
        max_length=config.max_length,
        vocab_size=config.architecture.vocab_size,
        max_batch_size=rows,
        max_batch_tokens=tokens,
        prefix_caching=settings.kv_cache.prefix_caching,
        draft_tokens=settings.speculative_tokens,
        ranks=settings.ranks,
        connector=settings.kv_cache.connector is not None,
        blocks_per_read=max(1, _READ_BYTES // block_bytes),
        peer_timeout=settings.peer_timeout,
        stall_timeout=settings.stall_timeout,
    )
    executor = Executor(model, blocks, block_size, rows, tokens, capture)
    if settings.fill_gate and settings.fill_gate.skip_context:
        executor.fill_with_noise()
    return executor, limits


def _pool_blocks(settings: WorkerSettings, max_length: int, block_bytes: int, share: Share) -> int:
    block_size, asked = settings.block_size, settings.kv_cache.max_tokens
    field = f"spec.{settings.role}.kvCache.maxTokens"
    fitting = max(0, share.spare_bytes()) // block_bytes
    if asked and asked < block_size:
        raise WorkerError(
            Reason.INSUFFICIENT_KV_CACHE, f"{field} is {asked}, less than a block of {block_size}."
        )
    if fitting < (asked or block_size) // block_size:
        problem = (
            f"After the model, {share.device} has memory for {fitting * block_size} tokens of KV. "
            f"Lower {field} or maxBatchTokens, or give the worker more memory."
        )
        raise WorkerError(Reason.INSUFFICIENT_KV_CACHE, problem)
    if asked:
        return asked // block_size
    longest = -(-max_length // block_size)
    if not share.is_gpu:
        fitting = min(fitting, max(longest, _CPU_POOL_BYTES // block_bytes))
    return min(fitting, settings.max_batch_size * longest)
