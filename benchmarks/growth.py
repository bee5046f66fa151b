"""Time and memory at ten times the prompt, the streams and the pool, on SmolLM2-135M. Linux only."""

import re
import time
from pathlib import Path

from benchmarks.pairs import processor
from benchmarks.serving import serve, smol
from tests.support.client import Client
from tests.support.manifests import AGGREGATED


def measure(server: Client, streams: int, length: int, output: int) -> tuple[float, float]:
    """Seconds, and the MiB by which the engine's memory peaked above where it began."""

    def size(name: str) -> float:
        return int(re.findall(rf"{name}:\s+(\d+)", (process / "status").read_text())[0]) / 1024

    process = Path(f"/proc/{server.worker('gen')['enginePids'][0]}")
    (process / "clear_refs").write_text("5")
    before, began = size("VmRSS"), time.perf_counter()
    serve(server, streams, length, output)
    return time.perf_counter() - began, size("VmHWM") - before


def main() -> None:
    print(f"{processor()}. One run each, on a new worker. The pool's pages count once they are written.\n")
    print("| Streams | Prompt | Output | Pool | Time | Memory | Its KV |\n|---|---|---|---|---|---|---|")
    cases = [
        (1, 400, 1, 8192),
        (1, 4000, 1, 8192),
        (12, 32, 16, 8192),
        (120, 32, 16, 8192),
        (12, 32, 16, 81920),
    ]
    for streams, length, output, pool in cases:
        with smol(gen={"kvCache": {"maxTokens": pool}}, **AGGREGATED) as up:
            serve(up, 1, 16, 2)
            seconds, added = measure(up, streams, length, output)
        kv = streams * (length + output) * 30 * 2 * 3 * 64 * 2 / 2**20
        cells = streams, length, output, pool, f"{seconds:.2f} s", f"{added:.0f} MiB", f"{kv:.0f} MiB"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
