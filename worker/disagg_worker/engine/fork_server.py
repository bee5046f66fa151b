"""The fork server imports the engine once, and forks a rank for each front that asks. `disagg up` runs one.

The imports take most of a small model's start, and each rank would repeat them. Nothing here touches a GPU
or starts torch's threads, so a fork is safe.

A front sends a socket, followed by the descriptors that its rank is to have. On that socket it writes one
line with the rank's config and environment, and reads a line with the process id and one with the exit code.
When it closes the socket, as it does by dying, the rank is killed.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from disagg_core import process
from disagg_worker.engine import __main__ as engine
from disagg_worker.engine.messages import RankConfig

_MAX_DESCRIPTORS = 128


def main() -> NoReturn:
    requests = socket.socket(fileno=int(sys.argv[1]))
    engine.import_engine()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, _MAX_DESCRIPTORS)[1]:
        _fork(lambda: _supervise_rank(requests, *descriptors))
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)  # The supervisor and all fronts have gone.


def _supervise_rank(requests: socket.socket, front: int, *descriptors: int) -> None:
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    connection = socket.socket(fileno=front)
    connection.setblocking(True)
    with connection.makefile("rb") as stream:
        if not (line := stream.readline()).endswith(b"\n"):
            return
    config, environment = json.loads(line)
    os.environ.clear()
    os.environ.update(environment)
    os.environ.update(process.child_environment({}))

    def run_rank() -> None:
        connection.close()
        engine.run(RankConfig.model_validate(config).with_descriptors(descriptors))

    def end_with_the_front() -> None:
        with contextlib.suppress(ConnectionError):
            connection.recv(1)
        os._exit(0)  # The rank dies with its parent, which is this process.

    pid = _fork(run_rank)
    for descriptor in descriptors:
        os.close(descriptor)
    threading.Thread(target=end_with_the_front, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        connection.sendall(b"%d\n" % pid)
        _, status = os.waitpid(pid, 0)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))


def _fork(work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main()
