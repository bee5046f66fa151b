"""This module sets up disagg's processes, and ensures that none outlives its parent."""

import contextlib
import ctypes
import gc
import importlib
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator

from disagg_core import logs

_PARENT = "DISAGG_PARENT_PID"
_PR_SET_PDEATHSIG = 1


def module_command(module: str) -> list[str]:
    # -P keeps the user's working directory off the import path.
    return [sys.executable, "-P", "-m", module]


def child_environment(extra: dict[str, str]) -> dict[str, str]:
    return os.environ | extra | {_PARENT: str(os.getpid())}


def huge_pages() -> dict[str, str]:
    """Returns the variable that turns on huge pages, in which a CPU's step takes a tenth less time."""
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}


def begin(name: str) -> None:
    """Sets up logging, raises the limit on open files, and makes this process exit with its parent."""
    logs.configure(name)
    with contextlib.suppress(ValueError, OSError):  # a request takes three sockets, and shells allow 1,024
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16), hard))
    if parent := os.environ.get(_PARENT):
        if sys.platform == "linux":  # this also ends a process that is stopped or stuck
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=_exit_with, args=(int(parent),), name="parent", daemon=True).start()


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Keeps the garbage collector off what is imported inside.

    Those objects are never freed, so scanning them only delays a start.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_transformers_without_torch() -> None:
    """Imports transformers with torch hidden from it, for the life of the process.

    Configs and tokenizers do not need torch, and with it they import sympy and much else.
    """
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    sys.modules["torch"] = None  # type: ignore[assignment]
    importlib.import_module("transformers")
    del sys.modules["torch"]


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def describe_exit(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
