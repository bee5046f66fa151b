"""The engine process. Its front starts it with a socket's descriptor and the worker's incarnation."""

import faulthandler
import gc
import logging
import os
import signal
import sys
import threading

from disagg_core import process
from disagg_core.errors import Reason, WorkerError
from disagg_core.settings import WorkerSettings
from disagg_core.worker_status import Fault
from disagg_worker.engine.channel import Channel

log = logging.getLogger(__name__)

_STACK_BYTES = 128 * 2**20


def main() -> None:
    settings = WorkerSettings.from_environment()
    process.begin(f"{settings.name}/engine")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for number in (signal.SIGINT, signal.SIGTERM):  # the front drains, and then ends this process
        signal.signal(number, signal.SIG_IGN)
    # llguidance recurses as deep as a grammar does. This is many times the stack that the router tries it on.
    threading.stack_size(_STACK_BYTES)
    channel = Channel(int(sys.argv[1]))
    try:
        from disagg_worker.engine.startup import start  # slow, so the front hears of a failure in it too

        engine = start(settings, sys.argv[2], channel)
        gc.freeze()  # a full collection over torch's and transformers' objects would pause every stream
        engine.run()
    except WorkerError as error:
        channel.send(Fault(reason=error.reason, message=error.message))
    except Exception as error:
        log.exception("The engine failed.")
        out_of_memory = type(error).__name__ in ("OutOfMemoryError", "MemoryError")
        reason = Reason.OUT_OF_MEMORY if out_of_memory else Reason.CRASHED
        channel.send(
            Fault(reason=reason, message=f"The engine raised {type(error).__name__}: {error}"[:1000])
        )
    os._exit(1)  # NIXL's destructors can wait on a peer


if __name__ == "__main__":
    main()
