"""Measuring two things side by side, so that a noisy machine disturbs both alike."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

PAIRS = int(os.environ.get("PAIRS", 9))
THREADS = sorted({1, os.cpu_count() or 1})


def processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else f"model name: {platform.processor()}"
    extensions = sorted(set(re.findall(r"\b(amx_tile|avx512_bf16|avx512f|avx2)\b", text)))
    return f"{re.findall(r'model name.*?: (.*)', text)[0]}, {os.cpu_count()} cores ({', '.join(extensions)})"


def heading(machine: str) -> None:
    print(f"{machine}. Medians of {PAIRS} interleaved pairs, and the range of their ratios.\n")
    print("| Work | Ours | Against | Theirs | Ratio | Range |\n|---|---|---|---|---|---|", flush=True)


def rate(work: Callable[[], float]) -> Callable[[], float]:
    """From a function that returns how much it did, to one that returns how much per second."""

    def timed() -> float:
        began = time.perf_counter()
        return work() / (time.perf_counter() - began)

    return timed


def compare(
    work: str, unit: str, ours: Callable[[], float], against: str, theirs: Callable[[], float]
) -> None:
    """Prints a row of the table. The first pair warms up, and the two take turns to go first."""
    pairs = [(ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1] for turn in range(PAIRS + 1)][1:]
    mine, other = (statistics.median(column) for column in zip(*pairs, strict=True))
    ratios = [first / second for first, second in pairs]
    spread = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {work} | {mine:.4g} {unit} | {against} | {other:.4g} {unit} | {spread} |", flush=True)
