"""Trial steps, so that no request waits for a compile, and so that a GPU shows what a step takes."""

import numpy as np

from disagg_worker.model.runner import Runner
from disagg_worker.plan import Biases, Ints, LogitsProcessors, Plan, SamplerSettings

_COSTLIEST = SamplerSettings(temperature=1, top_p=0.5, logprobs=1)
# A quantised head has other tiles for a step of this many tokens than for the fewest or the most.
_MIDDLE_STEP = 32


def warm_up(runner: Runner, tokens: int, samples: int) -> None:
    """Runs short steps, and then one of this many tokens that makes this many draws of the costliest kind."""
    length = min(tokens, runner.model.max_length)
    whole, rest = divmod(tokens, length)
    prompts = ([rest] if rest else []) + [length] * whole
    for counts in ([1], [min(length, _MIDDLE_STEP)], prompts[-runner.max_rows :]):
        plan = _trial(runner, np.array(counts, np.int64), samples)
        biases = Biases.of({0: 1})
        runner.run(plan, LogitsProcessors(biases=[(sample, biases) for sample in range(plan.samples.sum())]))


def _trial(runner: Runner, counts: Ints, samples: int) -> Plan:
    """Every row is in slot 0, and writes to the padding blocks."""
    zeros = np.zeros_like(counts)
    tables = [
        [(0, index, inputs.padding_block) for index in range(inputs.tables.on_host.shape[1])]
        for inputs in runner.inputs
    ]
    return Plan(
        slots=zeros,
        starts=zeros,
        counts=counts,
        samples=(samples - (counts.cumsum() - counts)).clip(0, counts),
        tokens=np.zeros(counts.sum(), np.int64),
        joined=[(0, _COSTLIEST)],
        new_blocks=[np.array(table, np.int64) for table in tables],
        scored=np.zeros((0, 2), np.int64),
    )
