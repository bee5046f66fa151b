"""Where a fill gate takes part in scheduling."""

from typing import TYPE_CHECKING

from disagg_worker.scheduling.sequence import Sequence
from disagg_worker.scheduling.step import Step

if TYPE_CHECKING:
    from disagg_worker.scheduling.table import SequenceTable


class Hooks:
    """These are the hooks of a worker with no gate, and they change nothing."""

    @property
    def holds_steps(self) -> bool:
        return False

    @property
    def skips_prefills(self) -> bool:
        return False

    def lets_in(self, table: "SequenceTable", sequence: Sequence) -> bool:
        """If this says no to an arrival, the hooks answer it, or add it again later."""
        return True

    def on_admission(self, sequence: Sequence) -> None:
        pass

    def on_read(self) -> None:
        """A read has ended well on some rank."""

    def on_removal(self, table: "SequenceTable", sequence_id: str) -> bool:
        """Says whether the hooks were keeping this sequence out."""
        return False

    def before_admissions(self, table: "SequenceTable", now: float) -> None:
        pass

    def after_admissions(self, table: "SequenceTable", now: float) -> None:
        pass

    def on_landing(self, step: Step, accepted_drafts: int, now: float) -> None:
        pass
