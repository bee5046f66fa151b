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
from disagg_worker.engine.messages import Loaded, Loading
from disagg_worker.engine.step import Steps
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

T = TypeVar("T")

_READ_BYTES = 32 * 2**20
_CPU_POOL_BYTES = 2 * 2**30  # a laptop has other uses for its memory


def start(settings: WorkerSettings, incarnation: str, channel: Channel) -> Engine:
    def report(progress: Progress) -> None:
        channel.send(Loading(progress))

    share = claim(settings.device, settings.local_index, settings.local_workers)
    report(Progress(activity="Fetching the config"))
    folder = _from_hub(lambda: files.locate(settings.model), channel)
    config = read_config(folder, settings.model.max_length)
    dtype = share.dtype(settings.model.dtype, config.stored_dtype)
    weights, weights_id = _weights(settings, folder, dtype, share, channel)
    shape = config.architecture
    model = Transformer(
        shape,
        weights,
        share.backend(),
        config.max_length,
        lambda done: report(Progress(activity="Loading weights", done=done, total=shape.layers)),
    )
    report(Progress(activity="Warming up"))
    executor, limits = _executor(settings, config, model, share)
    reads = None
    if settings.transfers:
        from disagg_worker.transfer.nixl_reads import NixlReads  # Linux only

        reads = NixlReads(incarnation, executor.blocks, channel.wake)
    tokenizer = [folder / name for name in TOKENIZER_FILES if (folder / name).exists()]
    identity = Identity(
        weights=weights_id,
        config=shape.digest(),
        tokenizer=f"{files.content_hash(tokenizer)}-{shape.vocab_size}",
        dtype=str(dtype).removeprefix("torch."),
        block_size=settings.block_size,
        kv_layout=KV_LAYOUT_VERSION,
    )
    loaded = LoadedModel(
        identity=identity,
        device=str(share.device),
        vocab_size=shape.vocab_size,
        max_length=config.max_length,
        eos_tokens=config.eos_tokens,
        defaults=config.defaults,
    )
    grammars = Grammars(folder, shape.vocab_size, config.eos_tokens, channel.wake)
    if settings.role == "gen":
        grammars.warm_up()
    engine = Engine(
        channel, _scheduler(settings, incarnation, limits, executor), Steps(executor), grammars, reads
    )
    engine.report()
    channel.send(Loaded(loaded, model.backend.name, folder, reads.pool if reads else None))
    return engine


def _scheduler(settings: WorkerSettings, incarnation: str, limits: Limits, executor: Executor) -> Scheduler:
    if not (wanted := settings.fill_gate):
        return Scheduler(settings.name, limits)
    if wanted.skip_context:
        executor.fill_with_noise()
        limits = dataclasses.replace(limits, prefix_caching=False)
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
) -> tuple[Weights, str]:
    if settings.model.random_weights:
        noise = RandomWeights(dtype, share.device)
        return noise, noise.identity
    paths = _from_hub(
        lambda: files.weight_files(settings.model, folder, lambda progress: channel.send(Loading(progress))),
        channel,
    )
    channel.send(Loading(Progress(activity="Checking weights")))
    return StoredWeights(paths, dtype, share.device), files.content_hash(paths)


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
    blocks = _pool_blocks(settings, config.max_length, block_bytes, share)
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
        blocks_per_read=max(1, _READ_BYTES // block_bytes),
        peer_timeout=settings.peer_timeout,
        stall_timeout=settings.stall_timeout,
    )
    return Executor(model, blocks, block_size, rows, tokens, capture), limits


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
