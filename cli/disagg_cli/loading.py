"""This module shows the progress of each worker that `disagg up` is loading."""

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TaskProgressColumn, TextColumn

from disagg_cli.local.deployment import LocalDeployment


class Loading:
    """Each loading worker gets a bar on a terminal, and a line for each stage elsewhere."""

    def __init__(self, console: Console) -> None:
        description = TextColumn("{task.description}", markup=False)
        columns = SpinnerColumn(), description, BarColumn(), TaskProgressColumn()
        self._bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._shown: dict[str, tuple[str, TaskID]] = {}

    def show(self, deployment: LocalDeployment) -> None:
        for slot in deployment.workers:
            progress = slot.worker.progress if slot.worker else None
            text = f"{slot.name}: {progress.activity}" if progress else None
            if slot.name in self._shown and self._shown[slot.name][0] != text:
                self._bars.remove_task(self._shown.pop(slot.name)[1])
            if progress and text:
                if slot.name not in self._shown:
                    self._shown[slot.name] = text, self._bars.add_task(text, total=None)
                    if self._bars.disable:
                        self._bars.console.print(text)
                self._bars.update(
                    self._shown[slot.name][1], completed=progress.done, total=progress.total or None
                )
        if self._shown:
            self._bars.start()
        else:
            self.hide()

    def hide(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()
