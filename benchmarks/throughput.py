"""Tokens/s through the router of one aggregated worker, beside llama-server and vLLM if they are on the PATH.

Each side runs with the threads, and each peer in the dtype, that a short trial finds best for it.
"""

import contextlib
import functools
import itertools
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.llama_server import llama_server
from benchmarks.pairs import THREADS, compare, heading, processor, rate
from benchmarks.serving import SIZES, aggregated, prompts, smol_name
from benchmarks.vllm_server import vllm_server
from tests.support.client import Client, at_once, greedy
from tests.support.models import smol_folder

INPUT, OUTPUT, TRIAL = 128, 64, 4
STREAMS = (1, 16)
Start = Callable[[], contextlib.AbstractContextManager[Client]]


@functools.cache
def whole_characters() -> dict[int, int]:
    """A logit bias for llama-server, which fails a stream that begins with a part of a character."""
    tokenizer = AutoTokenizer.from_pretrained(smol_folder())
    return {token: -100 for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([token])}


def complete(name: str, server: Client, streams: int, length: int = INPUT, count: int = OUTPUT) -> int:
    options = {"stream": True, "stream_options": {"include_usage": True}}
    if name.startswith("llama-server"):
        options["logit_bias"] = whole_characters()
    answers = at_once(lambda prompt: server.ask(greedy(prompt, count, **options)), prompts(streams, length))
    return sum(answer.body["usage"]["completion_tokens"] for answer in answers)


def peers(folder: Path) -> Iterator[dict[str, Start]]:
    """Yields each peer's ways to run, by name."""
    kinds = [
        ("llama-server", llama_server, ("BF16", "F16", "F32")),
        ("vllm", vllm_server, ("bfloat16", "float32")),
    ]
    for program, start, dtypes in kinds:
        if not shutil.which(program):
            print(f"{program} is not on the PATH, so it has no rows.", file=sys.stderr)
            continue
        yield {
            f"{program}, {dtype}, threads: {threads}": functools.partial(start, folder, dtype, threads)
            for dtype, threads in itertools.product(dtypes, THREADS)
        }


def best(ways: dict[str, Start]) -> dict[int, str]:
    """Returns the fastest way for each number of streams."""
    rates: dict[int, dict[str, float]] = {streams: {} for streams in STREAMS}
    for name, start in ways.items():
        with start() as server:
            complete(name, server, 2, 8, 2)
            for streams in STREAMS:
                trial = rate(
                    functools.partial(complete, name, server, streams, INPUT // TRIAL, OUTPUT // TRIAL)
                )
                rates[streams][name] = max(trial(), trial())
    print("Trials, in tokens/s:", rates, file=sys.stderr)
    return {streams: max(found, key=found.__getitem__) for streams, found in rates.items()}


def streams_beside_peers(size: str) -> None:
    own: dict[str, Start] = {
        f"threads: {threads}": functools.partial(aggregated, size, "bfloat16", OMP_NUM_THREADS=str(threads))
        for threads in THREADS
    }
    own_best = best(own)
    for ways in peers(smol_folder(smol_name(size))):
        for streams, name in best(ways).items():
            with own[own_best[streams]]() as up, ways[name]() as peer:
                ours = rate(functools.partial(complete, "disagg", up, streams))
                theirs = rate(functools.partial(complete, name, peer, streams))
                compare(f"{size}, streams: {streams}, {own_best[streams]}", "tokens/s", ours, name, theirs)


if __name__ == "__main__":
    heading(processor())
    for each in SIZES:
        streams_beside_peers(each)
