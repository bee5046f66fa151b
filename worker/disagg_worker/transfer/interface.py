"""What the engine needs of anything that fills or reads its blocks in the background."""

from typing import NamedTuple, Protocol, TypeVar

from disagg_core.wire import Peer, Pool
from disagg_worker.plan import MAIN

Job = TypeVar("Job", contravariant=True)


class RemoteRead(NamedTuple):
    peer: Peer
    pools: list[Pool]
    remote: list[int]
    local: list[int]
    group: int = MAIN


class ConnectorCopy(NamedTuple):
    request: str
    saving: bool
    keys: list[str]
    blocks: list[int]
    group: int = MAIN


class Ended(NamedTuple):
    id: int
    error: str | None = None
    blocks: int = 0
    """How many were filled, from the first on. A read counts only those of the main group."""
    bytes: int = 0
    """Read from a peer."""
    seconds: float = 0.0
    """That this read added to the time in which any was in flight."""


class Transfers(Protocol[Job]):
    """No call blocks. Each transfer that starts ends exactly once, and may touch its blocks until then."""

    def start(self, transfer_id: int, job: Job) -> None: ...

    def poll(self) -> list[Ended]: ...

    def abandon(self, transfer_id: int) -> None:
        """Nobody waits for it any more. It still has to end. One that is not known here is ignored."""
