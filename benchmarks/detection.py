"""How soon a fault is noticed: from the signal to the error that a waiting client gets."""

import signal
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.pairs import PAIRS, processor
from tests.support.client import greedy
from tests.support.models import prompt_of, write_tiny_model
from tests.support.processes import pids_of, send
from tests.support.rig import Rig

PEER_TIMEOUT, STALL_TIMEOUT = 2, 4


def notice(rig: Rig, role: str, number: int, engine_only: bool) -> float:
    member = getattr(rig, role)
    pids = pids_of(member.status())[engine_only:]
    call = rig.start(greedy(prompt_of(8000 if role == "ctx" else 20, time.time()), 8000))
    rig.wait(lambda: member.blocks("active"))
    began = time.monotonic()
    send(number, *pids)
    answer = call.finish()
    seconds = time.monotonic() - began
    assert member.name in answer.error["message"], answer.body
    rig.relaunch(member)
    return seconds


def steps_until_freed(rig: Rig) -> float:
    """Returns the steps whose tokens the client never got. The engine is held still for the cancel."""
    before = rig.gen.status()["steps"]
    call = rig.start(greedy(prompt_of(200), 8000, stream=True), label="cancelled")
    call.next_chunk()
    with rig.gen.engine_frozen():
        rig.cancel("cancelled")
        answer = call.finish()
        assert answer.finish == "cancelled"
    rig.wait_idle()
    return rig.gen.status()["steps"] - before - len(answer.tokens)


def row(name: str, limit: str, values: list[float], unit: str) -> None:
    print(
        f"| {name} | {limit} | {statistics.median(values):.3g} {unit} | {max(values):.3g} {unit} |",
        flush=True,
    )


def main() -> None:
    faults = {
        "killed": (signal.SIGKILL, False, 1),
        "frozen": (signal.SIGSTOP, False, PEER_TIMEOUT + 1),
        "engine frozen": (signal.SIGSTOP, True, STALL_TIMEOUT + 1),
    }
    print(
        f"{processor()}. {PAIRS} runs each; peer timeout {PEER_TIMEOUT} s, stall timeout {STALL_TIMEOUT} s.\n"
    )
    print("| Fault | Limit | Median | Longest |\n|---|---|---|---|")
    recovery = {"peerTimeoutSeconds": PEER_TIMEOUT, "stallTimeoutSeconds": STALL_TIMEOUT}
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder))
        with Rig(model, ctx={"maxBatchTokens": 8}, router={"maxRetries": 0}, recovery=recovery) as rig:
            for role in ("gen", "ctx"):
                for name, (number, engine_only, limit) in faults.items():
                    times = [notice(rig, role, number, engine_only) for _ in range(PAIRS)]
                    row(f"{role.upper()} {name}", f"{limit} s", times, "s")
            row(
                "Blocks back after a cancel",
                "2 steps",
                [steps_until_freed(rig) for _ in range(PAIRS)],
                "steps",
            )


if __name__ == "__main__":
    main()
