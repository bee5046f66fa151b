"""What the router knows of one incarnation of a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field

from disagg_core.errors import ROLE_FAILED
from disagg_core.wire import Failure, Peer
from disagg_core.worker_status import LoadedModel, WorkerStatus


@dataclass(eq=False)
class Remote:
    status: WorkerStatus
    heard: float = 0.0
    reachable: bool = True
    """Whether the last heartbeat was answered."""
    readable: bool = False
    """Whether the router has its tokenizer."""
    legs: int = 0
    """From this router."""
    other_legs: int = 0
    """From other routers, at the last heartbeat."""
    last_chosen: float = 0.0
    on_loss: set[Callable[[Failure], None]] = field(default_factory=set)

    @property
    def serving(self) -> bool:
        return self.reachable and self.readable and self.status.state == "Serving"

    @property
    def died(self) -> bool:
        """As opposed to leaving after a drain."""
        state = self.status.state
        return state in ("Stalled", "Failed") or (not self.reachable and state != "Draining")

    @property
    def model(self) -> LoadedModel:
        assert self.status.model
        return self.status.model

    @property
    def pool_tokens(self) -> int:
        return self.status.blocks.total * self.model.identity.block_size

    @property
    def max_length(self) -> int:
        return min(self.model.max_length, self.pool_tokens)

    @property
    def places(self) -> int:
        """How many legs this router may have open on a GEN."""
        return self.status.max_batch_size

    def peer(self) -> Peer:
        return Peer(self.status.name, self.status.url, self.status.incarnation)

    def failure(self, problem: str) -> Failure:
        role = self.status.role
        return Failure(ROLE_FAILED[role], f"The {role.upper()} worker {self.status.name} {problem}")
