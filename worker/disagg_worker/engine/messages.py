"""What a front and its engine tell each other, over a socket pair that nothing else can reach."""

import pickle
import struct
from dataclasses import dataclass, field
from pathlib import Path

from disagg_core.wire import Generate, Offer, Pool
from disagg_core.worker_status import Blocks, Fault, GateStatus, LoadedModel, Progress, Quarantine
from disagg_worker.scheduling.scheduler import Event

HEADER = struct.Struct("<I")


@dataclass(slots=True)
class StartPrefill:
    attempt: str
    tokens: list[int]
    first_block: int


@dataclass(slots=True)
class Offered:
    attempt: str
    offer: Offer
    pool: Pool


@dataclass(slots=True)
class Confirmed:
    attempt: str


@dataclass(slots=True)
class Abort:
    attempt: str


@dataclass(slots=True)
class EndLease:
    attempt: str


@dataclass(slots=True)
class ArmGate:
    pass


@dataclass(slots=True)
class Loading:
    progress: Progress
    fault: Fault | None = None
    """Why it has to try again."""


@dataclass(slots=True)
class Loaded:
    model: LoadedModel
    backend: str
    folder: Path
    pool: Pool | None


@dataclass(slots=True)
class Counters:
    steps: int = 0
    sequences: int = 0
    preemptions: int = 0
    aborts: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    reads: int = 0
    kv_bytes_read: int = 0
    blocks: Blocks = field(default_factory=Blocks)
    quarantine: list[Quarantine] = field(default_factory=list)
    fill_gate: GateStatus | None = None


@dataclass(slots=True)
class Report:
    """Sent on every turn of the loop, idle or not, so it is the engine's heartbeat too."""

    events: list[tuple[str, Event]]
    counters: Counters


Command = Generate | StartPrefill | Offered | Confirmed | Abort | EndLease | ArmGate
Update = Loading | Loaded | Report | Fault


def frame(message: Command | Update) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
