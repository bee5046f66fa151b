"""Trial steps, so that no request waits for a compile, and so that a GPU shows what a step takes."""

import numpy as np
import torch

from disagg_worker.model.runner import Runner
from disagg_worker.model.sampler import Draws, sample
from disagg_worker.model.slots import Slots
from disagg_worker.plan import LogitsProcessors, Plan, SamplerSettings


def warm_up(runner: Runner, tokens: int, samples: int) -> None:
    """Runs a decode, a step of this many prompt tokens, and the costliest kind of draw for so many rows."""
    length = min(tokens, runner.model.max_length)
    whole, rest = divmod(tokens, length)
    prompts = ([rest] if rest else []) + [length] * whole
    for counts in ([1], prompts[-runner.max_rows :]):
        runner.run(_trial(runner, counts))
    if samples:
        _draw(runner, samples)


def _trial(runner: Runner, counts: list[int]) -> Plan:
    """Every row is in slot 0, and writes to the padding block."""
    zeros = np.zeros(len(counts), np.int64)
    table = [(0, index, runner.padding_block) for index in range(-(-max(counts) // runner.block_size))]
    return Plan(
        slots=zeros,
        starts=zeros,
        counts=np.array(counts, np.int64),
        samples=(np.arange(len(counts)) == 0).astype(np.int64),
        tokens=np.zeros(sum(counts), np.int64),
        joined=[(0, SamplerSettings())],
        new_blocks=np.array(table, np.int64),
        scored=np.zeros((0, 2), np.int64),
    )


@torch.inference_mode()
def _draw(runner: Runner, samples: int) -> None:
    model = runner.model
    slots = Slots(1, 1, model.device)
    slots.join(0, SamplerSettings(temperature=1, top_p=0.5, logprobs=1))
    logits = torch.zeros(samples, model.config.vocab_size, device=model.device)
    zeros = np.zeros(samples, np.int64)
    sample(model.backend, logits, Draws.of(slots, zeros, zeros), LogitsProcessors())
