"""What the engine needs of anything that fills its blocks in the background."""

from typing import NamedTuple, Protocol, TypeVar

from disagg_core.wire import Peer, Pool

Job = TypeVar("Job", contravariant=True)


class RemoteRead(NamedTuple):
    peer: Peer
    pool: Pool
    remote: list[int]
    local: list[int]


class Ended(NamedTuple):
    id: int
    error: str | None = None
    bytes: int = 0


class Transfers(Protocol[Job]):
    """No call blocks. Each transfer that starts ends exactly once, and may write its blocks until then."""

    def start(self, transfer_id: int, job: Job) -> None: ...

    def poll(self) -> list[Ended]: ...

    def abandon(self, transfer_id: int) -> None:
        """Nobody waits for it any more. It still has to end."""
