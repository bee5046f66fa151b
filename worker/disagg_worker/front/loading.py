"""The front tracks how far its ranks have come in starting, and times each stage. This does no I/O."""

import re
from collections import defaultdict

from disagg_core.worker_status import Progress, Stage
from disagg_worker.engine.messages import WARMING_UP, Joined, Loading

_STARTING = Loading(Progress(activity="Starting"))


class Startup:
    def __init__(self, ranks: int, began: float) -> None:
        self.joined: dict[int, Joined] = {}
        self._latest = dict.fromkeys(range(ranks), _STARTING)
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = began

    @property
    def slowest(self) -> Loading:
        """Returns the update of the rank that is furthest behind. The others wait for it in the warm-up."""
        updates = [update for rank, update in self._latest.items() if rank not in self.joined]
        return min(
            updates or [self._latest[0]],
            key=lambda update: (update.fault is None, update.progress.activity == WARMING_UP),
        )

    def take(self, rank: int, update: Loading | Joined, now: float) -> None:
        stage = re.sub(r" \d+/\d+$|,.*", "", self.slowest.progress.activity)
        self._seconds[stage] += now - self._since
        self._since = now
        if isinstance(update, Joined):
            self.joined[rank] = update
        else:
            self._latest[rank] = update

    @property
    def stages(self) -> list[Stage]:
        return [Stage(name=name, seconds=round(seconds, 2)) for name, seconds in self._seconds.items()]

    def disagreement(self, ranks_in_a_pod: int) -> str | None:
        """Ranks in a pod must have opened the same files, and pods must have found the same contents."""
        opened = {(rank // ranks_in_a_pod, each.checkpoint) for rank, each in self.joined.items()}
        if len(opened) > len({pod for pod, _ in opened}):
            return "The ranks loaded different files, as the model changed while they started."
        if len({each.contents for each in self.joined.values() if each.contents}) > 1:
            return "The pods loaded different files. Each node must see the same model at spec.model.name."
        return None
