"""Tokens/s through the router beside `transformers.generate`, on SmolLM2-135M: 128 in and 64 out."""

import functools
import itertools
import random
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.pairs import compare, heading, processor, rate
from tests.support.client import Client, at_once, greedy
from tests.support.models import SMOL, smol_folder
from tests.support.up import Up, manifest

INPUT, OUTPUT = 128, 64
_chance = random.Random(0)


def prompts(streams: int) -> list[list[int]]:
    """New ones each time, so that no cache helps."""
    return [_chance.choices(range(100, 40000), k=INPUT) for _ in range(streams)]


def serve(server: Client, streams: int) -> int:
    answers = at_once(lambda prompt: server.ask(greedy(prompt, OUTPUT, stream=True)), prompts(streams))
    return sum(len(answer.tokens) for answer in answers)


def generate(model: Any, threads: int, streams: int, count: int = OUTPUT) -> int:
    torch.set_num_threads(threads)
    batch = torch.tensor(prompts(streams))
    limits = {"max_new_tokens": count, "min_new_tokens": count}
    model.generate(batch, attention_mask=torch.ones_like(batch), do_sample=False, pad_token_id=0, **limits)
    return streams * count


def main() -> None:
    models = [AutoModelForCausalLM.from_pretrained(smol_folder(), dtype=d) for d in ("float32", "bfloat16")]
    choices = list(itertools.product(models, {1, torch.get_num_threads()}))
    heading(processor())
    with Up(manifest(SMOL, model={"dtype": "auto"}, ctx={"replicas": 0})) as up:
        for streams in (1, 16):
            trials = [rate(functools.partial(generate, *choice, streams, 16))() for choice in choices]
            model, threads = choices[trials.index(max(trials))]
            compare(
                f"{streams} streams, aggregated, {up.worker('gen')['model']['identity']['dtype']}",
                "tokens/s",
                rate(functools.partial(serve, up, streams)),
                f"`transformers.generate`, {str(model.dtype).removeprefix('torch.')}, {threads} threads",
                rate(functools.partial(generate, model, threads, streams)),
            )


if __name__ == "__main__":
    main()
