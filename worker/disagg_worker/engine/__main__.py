"""This is the engine process of one rank. A front or an agent starts it with a `RankConfig`."""

import faulthandler
import functools
import gc
import importlib
import logging
import os
import signal
import sys
import threading
import time
from importlib.util import find_spec
from typing import NoReturn

from disagg_core import process
from disagg_core.errors import Reason, WorkerError
from disagg_core.settings import WorkerSettings
from disagg_core.worker_status import Fault
from disagg_worker.engine.channel import Channel
from disagg_worker.engine.messages import RankConfig

log = logging.getLogger(__name__)

_STACK_BYTES = 128 * 2**20
_BYSTANDER_SECONDS = 3


@functools.cache
def import_engine() -> None:
    with process.lasting_imports():
        process.import_transformers_without_torch()
        importlib.import_module("disagg_worker.engine.startup")


def run(rank_config: RankConfig) -> NoReturn:
    settings = WorkerSettings.from_environment()
    process.begin(f"{settings.name}/{rank_config.rank}")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for number in (signal.SIGINT, signal.SIGTERM):  # The front drains the worker, and then ends this process.
        signal.signal(number, signal.SIG_IGN)
    # llguidance recurses as deep as a grammar does. This is many times the stack that the router tries it on.
    threading.stack_size(_STACK_BYTES)
    channel = Channel(rank_config)
    try:
        if not find_spec("torch"):
            problem = "This image has no torch. spec.image and the chart's workerImage take disagg-worker."
            raise WorkerError(Reason.INVALID_SPEC, problem)
        import_engine()  # The import is inside the `try`, so that the front hears if it fails.
        from disagg_worker.engine.startup import start

        engine = start(settings, rank_config, channel)
        gc.freeze()  # A full collection over torch's and transformers' objects would pause every stream.
        engine.run()
    except WorkerError as error:
        channel.send(Fault(reason=error.reason, message=error.message))
    except Exception as error:
        # The wait lets the front blame the rank that failed first, and end this one.
        if type(error).__name__ == "RankLost":
            time.sleep(_BYSTANDER_SECONDS)
        log.exception("The engine failed.")
        out_of_memory = type(error).__name__ in ("OutOfMemoryError", "MemoryError")
        reason = Reason.OUT_OF_MEMORY if out_of_memory else Reason.CRASHED
        problem = f"The engine raised {type(error).__name__}: {error}"[:1000].rstrip(".")
        channel.send(Fault(reason=reason, message=f"{problem}."))
    os._exit(1)  # NIXL's destructors can wait on a peer


if __name__ == "__main__":
    run(RankConfig.model_validate_json(sys.argv[1]))
