"""Where disaggregation pays and where it does not: 1 CTX and 1 GEN beside 2 aggregated workers."""

import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.pairs import compare, heading, processor, rate
from benchmarks.plots import figure
from benchmarks.serving import prompts, serve, smol
from tests.support.client import Call, Client, greedy

STREAMS, LONG_PROMPT, ARRIVALS = 4, 768, 2
CHUNKS = {"maxBatchTokens": 256}


def gaps_of(stream: Call) -> list[float]:
    times = []
    while (chunk := stream.next_chunk()) and not chunk["choices"][0]["finish_reason"]:
        times.append(time.perf_counter())
    stream.finish()
    return [1000 * (later - earlier) for earlier, later in itertools.pairwise(times)]


def p99_while_prompts_arrive(server: Client, kept: list[float]) -> float:
    streams = [server.start(greedy(prompt, 2000, stream=True), "steady") for prompt in prompts(STREAMS, 16)]
    for stream in streams:
        stream.next_chunk()
    with ThreadPoolExecutor(STREAMS) as threads:
        reading = threads.map(gaps_of, streams)
        for prompt in prompts(ARRIVALS, LONG_PROMPT):
            server.ask(greedy(prompt, 1))
        server.cancel("steady")
        gaps = [gap for each in reading for gap in each]
    kept += gaps
    return float(np.percentile(gaps, 99))


def main() -> None:
    heading(processor())
    gaps: dict[str, list[float]] = {"1 CTX + 1 GEN": [], "2 aggregated": []}
    with (
        smol(ctx=CHUNKS, gen=CHUNKS) as split,
        smol(ctx={"replicas": 0}, gen=CHUNKS | {"replicas": 2}) as joined,
    ):
        servers = split, joined
        ours, theirs = map(functools.partial, [p99_while_prompts_arrive] * 2, servers, gaps.values())
        compare("p99 inter-token latency while long prompts arrive", "ms", ours, "2 aggregated", theirs)
        ours, theirs = (rate(functools.partial(serve, server, 8, 128, 16)) for server in servers)
        compare("8 streams, 128 in and 16 out", "tokens/s", ours, "2 aggregated", theirs)
    with figure("interference") as drawn:
        axes, ranks = drawn.subplots(), np.linspace(0, 100, 201)
        for name, values in gaps.items():
            axes.plot(ranks, np.percentile(values, ranks), label=name)
        axes.set(xlabel="percentile", ylabel="inter-token latency, ms", yscale="log")
        axes.legend(frameon=False)


if __name__ == "__main__":
    main()
