"""Tokens/s through the router of one aggregated worker, beside llama-server and vLLM if they are on the PATH.

Each side runs with the threads, and each peer in the dtype, that a short trial finds best for it.
"""

import contextlib
import functools
import itertools
import shutil
import sys
from typing import NamedTuple

from transformers import AutoTokenizer

from benchmarks.llama_server import llama_server
from benchmarks.pairs import THREADS, compare, heading, processor, rate
from benchmarks.serving import SIZES, aggregated, model_name, prompts
from benchmarks.vllm_server import vllm_server
from tests.support.client import Call, Client, at_once, greedy
from tests.support.models import smol_folder

INPUT, OUTPUT, TRIAL = 128, 64, 4
STREAMS = (1, 16)
DTYPES = {"disagg": ["bfloat16"], "llama-server": ["BF16", "F16", "F32"], "vllm": ["bfloat16", "float32"]}


@functools.cache
def whole_characters(size: str) -> dict[int, int]:
    """A logit bias for llama-server, which fails a stream that begins with a part of a character."""
    tokenizer = AutoTokenizer.from_pretrained(smol_folder(model_name(size)))
    return {token: -100 for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([token])}


def complete(way: "Way", server: Client, streams: int, length: int = INPUT, count: int = OUTPUT) -> int:
    options = {"stream": True, "stream_options": {"include_usage": True}}
    if way.program == "llama-server":
        options["logit_bias"] = whole_characters(way.size)
    bodies = [greedy(prompt, count, **options) for prompt in prompts(streams, length)]
    headers = {"Content-Type": "application/json"}  # which vLLM insists on
    answers = at_once(
        lambda body: Call(server.url, "POST", "/v1/completions", body, headers).finish(), bodies
    )
    return sum(answer.body["usage"]["completion_tokens"] for answer in answers)


class Way(NamedTuple):
    """A way to run a server."""

    size: str
    program: str
    dtype: str
    threads: int

    def __str__(self) -> str:
        return f"{self.program}, {self.dtype}, threads: {self.threads}"

    def start(self) -> contextlib.AbstractContextManager[Client]:
        if self.program == "disagg":
            return aggregated(self.size, self.dtype, OMP_NUM_THREADS=str(self.threads))
        server = llama_server if self.program == "llama-server" else vllm_server
        return server(smol_folder(model_name(self.size)), self.dtype, self.threads)


@functools.cache
def best(program: str, size: str) -> dict[int, Way]:
    """Returns the fastest way for each number of streams."""
    rates: dict[int, dict[Way, float]] = {streams: {} for streams in STREAMS}
    for dtype, threads in itertools.product(DTYPES[program], THREADS):
        way = Way(size, program, dtype, threads)
        with way.start() as server:
            complete(way, server, 2, 8, 2)
            for streams in STREAMS:
                trial = rate(
                    functools.partial(complete, way, server, streams, INPUT // TRIAL, OUTPUT // TRIAL)
                )
                rates[streams][way] = max(trial(), trial())
                print(
                    f"Trial of {way}, streams: {streams}: {rates[streams][way]:.1f} tokens/s", file=sys.stderr
                )
    return {streams: max(found, key=found.__getitem__) for streams, found in rates.items()}


def streams_beside_peers(
    size: str, peers: tuple[str, ...] = ("llama-server", "vllm"), trials_on: str = "135M"
) -> None:
    for program in peers:
        if not shutil.which(program):
            print(f"{program} is not on the PATH, so it has no rows.", file=sys.stderr)
            continue
        found = [best(each, trials_on) for each in ("disagg", program)]
        ways = {streams: [each[streams]._replace(size=size) for each in found] for streams in STREAMS}
        for (own, other), loads in itertools.groupby(STREAMS, ways.__getitem__):
            with own.start() as up, other.start() as peer:
                for streams in loads:
                    ours = rate(functools.partial(complete, own, up, streams))
                    theirs = rate(functools.partial(complete, other, peer, streams))
                    work = f"{size}, streams: {streams}, threads: {own.threads}"
                    compare(work, "tokens/s", ours, str(other), theirs)


if __name__ == "__main__":
    heading(processor())
    for each in SIZES:
        streams_beside_peers(each)
