"""Whole steps of an 8B model, through the scheduler and the pipeline, in a pool that fills the card."""

import functools
import random
import time

import numpy as np

from benchmarks.gpu import card
from benchmarks.gpu.card import BLOCK, DEVICE, DTYPE, TOKEN_BYTES, Measure, Rows
from benchmarks.pairs import PAIRS, compare
from disagg_core.wire import Sampling
from disagg_worker.kernels.triton.backend import TritonBackend
from disagg_worker.model.graphs import CudaGraphs
from disagg_worker.model.transformer import Transformer
from disagg_worker.model.weights import RandomWeights
from disagg_worker.plan import LAST_SAMPLE, LogitsProcessors, Plan
from tests.support.engine import Stepper
from tests.support.shapes import QWEN_8B

STEPS = 16  # in one measurement
OUTPUT = 2 * (PAIRS + 2) * (STEPS + 4) + 64
PROJECTIONS = 2 * (QWEN_8B.heads + QWEN_8B.kv_heads) * QWEN_8B.head_size + 3 * QWEN_8B.intermediate_size
IN_LAYERS = QWEN_8B.layers * QWEN_8B.hidden_size * PROJECTIONS
WEIGHT_BYTES = DTYPE.itemsize * (IN_LAYERS + QWEN_8B.vocab_size * QWEN_8B.hidden_size)
_chance = random.Random(0)


def rows() -> Rows:
    model = Transformer(QWEN_8B, RandomWeights(DTYPE, DEVICE), TritonBackend(card.processors()), 16384)
    blocks = card.blocks_that_fill_the_card()
    stepper = Stepper(model, blocks, BLOCK, 8192, 256, CudaGraphs(), prefix_caching=False)
    batches = {"256 uneven": card.uneven_lengths(256), "1 x 1,024": [1024], "64 x 1,024": [1024] * 64}
    for name, lengths in batches.items():
        if sum(lengths) + len(lengths) * (OUTPUT + BLOCK) <= blocks * BLOCK:
            yield f"8B with top_p, {name}", functools.partial(_decode, stepper, lengths)
    drafting = Stepper(model, blocks, BLOCK, 8192, 256, drafts=4, runner=stepper.runner, prefix_caching=False)
    yield "8B with speculation, 1 x 1,024", functools.partial(_decode, drafting, [1024])
    for length in (4096, 512):
        yield f"prefill, 8B, {length:,}", functools.partial(_prefill, stepper, length)


def _prompt(length: int) -> list[int]:
    return _chance.choices(range(QWEN_8B.vocab_size), k=length)


def _decode(stepper: Stepper, lengths: list[int], work: str) -> None:
    output = OUTPUT * (1 + stepper.scheduler.limits.draft_tokens)
    sequences = [
        stepper.add(
            str(index), _prompt(length), output, sampling=Sampling(temperature=0.8, top_p=0.95, seed=index)
        )
        for index, length in enumerate(lengths)
    ]

    def steps_per_second() -> float:
        stepper.step()  # which fills the pipeline
        began = time.perf_counter()
        for _ in range(STEPS):
            stepper.step()
        seconds = time.perf_counter() - began
        stepper.drain()
        assert stepper.scheduler.admitted == len(sequences)
        return STEPS / seconds

    def bandwidth() -> float:
        read = WEIGHT_BYTES + TOKEN_BYTES * sum(len(each.tokens) for each in sequences)
        return steps_per_second() * read / 1e9

    try:
        while any(each.prefilled for each in sequences):
            assert stepper.step()
        stepper.drain()
        compare(f"decode step, {work}", "GB/s", bandwidth, "a copy", card.copy_bandwidth())
        queued = functools.partial(_queued_steps_per_second, stepper, sequences)
        compare(f"GPU busy, {work}", "steps/s", steps_per_second, "steps queued back to back", queued)
    finally:
        for each in sequences:
            stepper.scheduler.remove(each.id)
        stepper.run()


def _queued_steps_per_second(stepper: Stepper, sequences: list) -> float:
    """Repeats the last step with no scheduler and no wait, so that the GPU always has the next one."""
    runner = stepper.runner
    ones = np.ones(len(sequences), np.int64)
    plan = Plan(
        slots=np.array([each.slot for each in sequences]),
        starts=np.array([each.computed_tokens - 1 for each in sequences]),
        counts=ones,
        samples=ones,
        tokens=ones * LAST_SAMPLE,
        joined=[],
        new_blocks=[np.zeros((0, 3), np.int64)],
        scored=np.zeros((0, 2), np.int64),
    )
    step = runner.prepare(plan)
    return card.speed(
        1, lambda: runner.sample(runner.forward(step, runner.load(step)), LogitsProcessors()), STEPS
    )()


def _prefill(stepper: Stepper, length: int, work: str) -> None:
    teraflops = 2 * length * (IN_LAYERS + QWEN_8B.layers * length * QWEN_8B.heads * QWEN_8B.head_size) / 1e12
    prompt = _prompt(length)
    ours: Measure = card.speed(teraflops, lambda: stepper.generate([prompt], 1), 2)
    compare(work, "TFLOP/s", ours, "a square product", card.matrix_rate())
