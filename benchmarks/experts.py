"""Tokens/s of a real mixture of experts, beside llama-server and transformers.

transformers runs in this process, with no HTTP, and takes its streams as one batch.
"""

import functools
import itertools

import torch
from transformers import AutoModelForCausalLM

from benchmarks import throughput
from benchmarks.pairs import THREADS, compare, heading, processor, rate
from benchmarks.serving import EXPERTS, GRANITE, prompts
from benchmarks.throughput import INPUT, OUTPUT, STREAMS, TRIAL


def generate(model, threads: int, streams: int, length: int = INPUT, count: int = OUTPUT) -> int:
    torch.set_num_threads(threads)
    tokens = torch.tensor(prompts(streams, length))
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[:, length:].numel()


def beside_transformers() -> None:
    models = {
        dtype: AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype) for dtype in ("bfloat16", "float32")
    }
    for streams in STREAMS:
        trials = {
            (dtype, threads): rate(
                functools.partial(generate, models[dtype], threads, streams, INPUT // TRIAL, OUTPUT // TRIAL)
            )()
            for dtype, threads in itertools.product(models, THREADS)
        }
        dtype, threads = max(trials, key=trials.__getitem__)
        own = throughput.best("disagg", EXPERTS)[streams]
        with own.start() as up:
            ours = rate(functools.partial(throughput.complete, own, up, streams))
            theirs = rate(functools.partial(generate, models[dtype], threads, streams))
            work = f"{EXPERTS}, streams: {streams}, threads: {own.threads}"
            compare(work, "tokens/s", ours, f"transformers, {dtype}, threads: {threads}", theirs)


if __name__ == "__main__":
    heading(processor())
    throughput.streams_beside_peers(EXPERTS, ("llama-server",), trials_on=EXPERTS)
    beside_transformers()
