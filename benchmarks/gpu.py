"""The kernels and whole steps on a GPU, beside what its memory and its matrix units can do.

`--rehearse` runs the same code on toy shapes under Triton's interpreter. Its figures mean nothing.
"""

import dataclasses
import random
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, GenerationConfig, Qwen3Config

from benchmarks.pairs import compare, heading, rate
from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.kernels.triton.launch import Launch
from disagg_worker.model.architecture import Architecture
from disagg_worker.model.graphs import CudaGraphs
from disagg_worker.model.runner import Runner
from disagg_worker.model.transformer import Transformer
from disagg_worker.model.weights import RandomWeights
from tests.support.engine import Stepper
from tests.support.kernels import batch_of, plan_of, scattered

REAL = "--rehearse" not in sys.argv
DEVICE, DTYPE, SCALE = (
    (torch.device("cuda"), torch.bfloat16, 1) if REAL else (torch.device("cpu"), torch.half, 64)
)
PROCESSORS = torch.cuda.get_device_properties().multi_processor_count if REAL else 1
BLOCK = 16
LLAMA_8B = Architecture(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_size=128,
)
QWEN_06B = Architecture(
    vocab_size=151936,
    hidden_size=1024,
    intermediate_size=3072,
    layers=28,
    heads=16,
    kv_heads=8,
    head_size=128,
    head_norm=True,
    tied_embeddings=True,
)
if not REAL:
    toy = {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 32,
        "layers": 1,
        "heads": 2,
        "kv_heads": 1,
    }
    LLAMA_8B, QWEN_06B = (dataclasses.replace(shape, **toy) for shape in (LLAMA_8B, QWEN_06B))


def synchronize() -> None:
    if REAL:
        torch.cuda.synchronize()


def speed(amount: float, work: Callable[[], object], repeats: int = 10) -> Callable[[], float]:
    def measure() -> float:
        synchronize()
        began = time.perf_counter()
        for _ in range(repeats if REAL else 1):
            work()
        synchronize()
        return amount * (repeats if REAL else 1) / (time.perf_counter() - began)

    return measure


def replayed(work: Callable[[], object]) -> Callable[[], object]:
    """As in a decode step, where launching costs no time."""
    return CudaGraphs()(work) if REAL else work


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def copy_bandwidth() -> Callable[[], float]:
    source, target = noise(2, 2**29 // SCALE**2)
    return speed(2 * source.nbytes / 1e9, lambda: target.copy_(source))


def matmul_rate() -> Callable[[], float]:
    square = noise(side := 8192 // SCALE, side)
    return speed(2 * side**3 / 1e12, lambda: square @ square.T)


def attention_alone(spans: list[tuple[int, int]]) -> tuple[Callable[[], object], int]:
    """One layer's attention without its RoPE, and the bytes of KV that it reads."""
    shape, rows, launches = LLAMA_8B, scattered(spans, BLOCK), list[Launch]()
    cache = noise(sum(len(row.blocks) for row in rows), shape.kv_heads, 2, BLOCK, shape.head_size)
    batch = batch_of(rows, BLOCK, DEVICE)
    query = noise(len(batch.tokens), shape.heads, shape.head_size)
    TritonBackend(PROCESSORS, launches.append).attention(query, cache, batch)
    return replayed(lambda: [launch.run() for launch in launches]), cache.nbytes


def kernels() -> None:
    for rows, length in ((max(1, 64 // SCALE), 4096 // SCALE), (1, 32768 // SCALE)):
        run, size = attention_alone([(length - 1, 1)] * rows)
        compare(
            f"decode attention, {rows} x {length}",
            "GB/s",
            speed(size / 1e9, run, 50),
            "a copy",
            copy_bandwidth(),
        )
    shape, length = LLAMA_8B, 4096 // SCALE
    query, (key, value) = noise(1, shape.heads, length, 128), noise(2, 1, shape.kv_heads, length, 128)
    work = 2 * length**2 * shape.heads * shape.head_size / 1e12
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        compare(
            f"prefill attention, {length}",
            "TFLOP/s",
            speed(work, attention_alone([(0, length)])[0]),
            "torch's flash attention",
            speed(
                work,
                lambda: F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True),
            ),
        )


def random_model(shape: Architecture, length: int) -> Transformer:
    return Transformer(shape, RandomWeights(DTYPE, DEVICE), TritonBackend(PROCESSORS), length)


def steps() -> None:
    shape, length, context = LLAMA_8B, 4096 // SCALE, 1024 // SCALE
    projections = 2 * (shape.heads + shape.kv_heads) * shape.head_size + 3 * shape.intermediate_size
    in_layers = shape.layers * shape.hidden_size * projections
    runner = Runner(
        random_model(shape, length), 64 * context // BLOCK, BLOCK, 64, length, CudaGraphs() if REAL else None
    )
    runner.fill_with_noise()
    for size in (1, 64 if REAL else 2):
        first = plan_of(scattered([(context - 1, 1)] * size, BLOCK), samples=1)
        runner.run(first)
        steady = dataclasses.replace(first, joined=[], new_blocks=first.new_blocks[:0])
        read = (
            2 * (in_layers + shape.vocab_size * shape.hidden_size)
            + runner.caches[0].data[: size * context // BLOCK].nbytes
        )
        step = speed(read / 1e9, lambda steady=steady: runner.run(steady))
        compare(f"decode step, 8B, {size} x {context}", "GB/s", step, "a copy", copy_bandwidth())
    prompt = plan_of(scattered([(0, length)], BLOCK), samples=1)
    work = 2 * length * (in_layers + shape.layers * length * shape.heads * shape.head_size) / 1e12
    prefill = speed(work, lambda: runner.run(prompt), 2)
    compare(f"prefill, 8B, {length}", "TFLOP/s", prefill, "a square product", matmul_rate())


def mixed_requests() -> None:
    shape, chance, count, output = QWEN_06B, random.Random(0), 256 // SCALE, max(2, 32 // SCALE)
    ours = Stepper(
        random_model(shape, 1024), 36 * count, BLOCK, 8192 // SCALE, count, CudaGraphs() if REAL else None
    )
    config = Qwen3Config(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=True,
    )
    with DEVICE:
        theirs = AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation="sdpa").eval()
    options = GenerationConfig(max_new_tokens=output, do_sample=False, eos_token_id=-1, pad_token_id=0)

    def prompts() -> list[list[int]]:
        lengths = [1 + index * 512 // SCALE // count for index in chance.sample(range(count), count)]
        return [chance.choices(range(shape.vocab_size), k=length) for length in lengths]

    def generate_batch() -> float:
        results = theirs.generate_batch(prompts(), options, progress_bar=False)
        return sum(len(result.generated_tokens) for result in results.values())

    generate = rate(lambda: sum(map(len, ours.generate(prompts(), output))))
    compare(f"{count} mixed requests, 0.6B", "tokens/s", generate, "`generate_batch`", rate(generate_batch))


if __name__ == "__main__":
    heading(torch.cuda.get_device_name() if REAL else "A rehearsal")
    for part in (kernels, steps, mixed_requests):
        part()
        torch.cuda.empty_cache()
