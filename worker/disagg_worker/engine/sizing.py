"""How large a step and a pool this rank has memory for."""

import gc
import logging
from collections.abc import Callable

import torch

from disagg_core.errors import Reason, WorkerError
from disagg_core.settings import WorkerSettings
from disagg_worker.model.device import Device
from disagg_worker.model.graphs import CudaGraphs
from disagg_worker.model.runner import Runner
from disagg_worker.model.transformer import Transformer
from disagg_worker.model.warm_up import warm_up
from disagg_worker.scheduling.limits import Limits

log = logging.getLogger(__name__)

_READ_BYTES = 32 * 2**20
_CPU_POOL_BYTES = 2 * 2**30  # a laptop has other uses for its memory


def sized_runner(settings: WorkerSettings, model: Transformer, device: Device) -> tuple[Runner, Limits]:
    block_size = settings.block_size
    rows = settings.max_batch_size
    tokens = settings.max_batch_tokens or (8192 if device.is_gpu else 512)
    samples = min(tokens, rows * (1 + settings.speculative_tokens)) if settings.role == "gen" else 0
    captures = device.is_gpu and model.backend.name == "triton"

    def make_runner(blocks: int) -> Runner:
        return Runner(model, blocks, block_size, rows, tokens, CudaGraphs() if captures else None)

    spare_bytes = _spare_after_trial(make_runner, device, tokens, samples)
    block_bytes = sum(block_size * len(group.heads) * group.token_bytes for group in model.kv_groups)
    wanted = _pool_blocks(settings, model.max_length, block_bytes, spare_bytes, device)
    blocks = model.shard.least(wanted, model.device)
    if blocks * block_size < model.max_length and model.shard.rank == 0:
        problem = (
            "The KV cache holds %d tokens, fewer than the model's length of %d. Longer requests are refused."
        )
        log.warning(problem, blocks * block_size, model.max_length)
    limits = Limits(
        blocks=blocks,
        block_size=block_size,
        max_length=model.max_length,
        vocab_size=model.config.vocab_size,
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
    runner = make_runner(blocks)
    if settings.fill_gate and settings.fill_gate.skip_context:
        runner.fill_with_noise()
    return runner, limits


def _spare_after_trial(
    make_runner: Callable[[int], Runner], device: Device, tokens: int, samples: int
) -> int:
    """A runner with no pool compiles the kernels. On a GPU it also takes all else that the real one will.

    That is the graphs, the largest step and the most draws, which stay in torch's cache while it is measured.
    """
    if not device.is_gpu:
        warm_up(make_runner(0), min(tokens, 2), min(samples, 1))
        return device.spare_bytes()
    torch.cuda.empty_cache()  # of what loading the weights took
    trial = make_runner(0)
    warm_up(trial, tokens, samples)
    spare_bytes = device.spare_bytes()
    del trial
    gc.collect()
    torch.cuda.empty_cache()
    return spare_bytes


def _pool_blocks(
    settings: WorkerSettings, max_length: int, block_bytes: int, spare_bytes: int, device: Device
) -> int:
    block_size, asked = settings.block_size, settings.kv_cache.max_tokens
    field = f"spec.{settings.role}.kvCache.maxTokens"
    fitting = max(0, spare_bytes) // block_bytes
    if asked and asked < block_size:
        raise WorkerError(
            Reason.INSUFFICIENT_KV_CACHE, f"{field} is {asked}, less than a block of {block_size}."
        )
    if fitting < (asked or block_size) // block_size:
        problem = (
            f"After the model, {device.torch_device} has memory for {fitting * block_size} tokens of KV. "
            f"Lower {field} or maxBatchTokens, or give the worker more memory."
        )
        raise WorkerError(Reason.INSUFFICIENT_KV_CACHE, problem)
    if asked:
        return asked // block_size
    longest = -(-max_length // block_size)
    if not device.is_gpu:
        fitting = min(fitting, max(longest, _CPU_POOL_BYTES // block_bytes))
    return min(fitting, settings.max_batch_size * longest)
