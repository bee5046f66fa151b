"""How large a step and a pool this rank has memory for."""

from disagg_core.errors import Reason, WorkerError
from disagg_core.settings import WorkerSettings
from disagg_worker.model.device import Device
from disagg_worker.model.graphs import CudaGraphs
from disagg_worker.model.runner import Runner
from disagg_worker.model.transformer import Transformer
from disagg_worker.model.warm_up import warm_up
from disagg_worker.scheduling.limits import Limits

_READ_BYTES = 32 * 2**20
_CPU_POOL_BYTES = 2 * 2**30  # a laptop has other uses for its memory


def sized_runner(settings: WorkerSettings, model: Transformer, device: Device) -> tuple[Runner, Limits]:
    block_size = settings.block_size
    rows = settings.max_batch_size
    tokens = settings.max_batch_tokens or (8192 if device.is_gpu else 512)
    samples = min(tokens, rows * (1 + settings.speculative_tokens)) if settings.role == "gen" else 0
    # A trial with no pool compiles the kernels and, on a GPU, shows what the largest step takes.
    trial = Runner(model, 0, block_size, rows, tokens)
    if device.is_gpu:
        warm_up(trial, tokens, samples)
    else:
        warm_up(trial, min(tokens, 2), min(samples, 1))
    block_bytes = sum(block_size * len(group.heads) * group.token_bytes for group in model.kv_groups)
    blocks = model.shard.least(_pool_blocks(settings, model.max_length, block_bytes, device), model.device)
    captures = device.is_gpu and model.backend.name == "triton" and settings.role == "gen"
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
    runner = Runner(model, blocks, block_size, rows, tokens, CudaGraphs() if captures else None)
    if settings.fill_gate and settings.fill_gate.skip_context:
        runner.fill_with_noise()
    return runner, limits


def _pool_blocks(settings: WorkerSettings, max_length: int, block_bytes: int, device: Device) -> int:
    block_size, asked = settings.block_size, settings.kv_cache.max_tokens
    field = f"spec.{settings.role}.kvCache.maxTokens"
    fitting = max(0, device.spare_bytes()) // block_bytes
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
