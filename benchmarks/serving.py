"""What the benchmarks on real models share."""

import os
import random

from tests.support.client import Client, at_once, greedy
from tests.support.manifests import AGGREGATED, manifest
from tests.support.models import SMOL
from tests.support.up import Up

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS = "Granite MoE"
"""This stands where the other benchmarks have a size of SmolLM2."""
SIZES = os.environ.get("SIZES", "135M 360M").split()
_chance = random.Random(0)


def smol(**spec) -> Up:
    return Up(manifest(SMOL, model={"dtype": "bfloat16"}, **spec))


def model_name(size: str) -> str:
    return GRANITE if size == EXPERTS else SMOL.replace("135M", size)


def aggregated(size: str, dtype: str, **environment: str) -> Up:
    return Up(manifest(model_name(size), model={"dtype": dtype}, **AGGREGATED), **environment)


def prompts(count: int, length: int) -> list[list[int]]:
    """New ones each time, so that no cache helps."""
    return [_chance.choices(range(100, 40000), k=length) for _ in range(count)]


def serve(server: Client, streams: int, length: int = 128, output: int = 64) -> int:
    answers = at_once(
        lambda prompt: server.ask(greedy(prompt, output, stream=True)), prompts(streams, length)
    )
    return sum(len(answer.tokens) for answer in answers)
