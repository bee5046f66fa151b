"""Another program's server, for as long as a benchmark needs it."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator

from tests.support.client import Call
from tests.support.processes import free_port, wait_until

_START_SECONDS = 900  # vLLM compiles its model


def wait_healthy(url: str, process: subprocess.Popen | None = None) -> None:
    def healthy() -> bool:
        assert not process or process.poll() is None, f"{process.args[0]} ended before it served"
        with contextlib.suppress(ConnectionError):
            return Call(url, "GET", "/health").response.status == 200
        return False

    wait_until(healthy, _START_SECONDS)


@contextlib.contextmanager
def listening(*command: str, **options) -> Iterator[tuple[str, int]]:
    """Its URL and its process id. `{port}` in the command is filled in."""
    port = free_port()
    arguments = [part.replace("{port}", str(port)) for part in command]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, process_group=0, **options) as process:
        try:
            wait_healthy(url := f"http://127.0.0.1:{port}", process)
            yield url, process.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
