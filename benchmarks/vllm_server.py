"""vLLM's CPU build on the same weights."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.listening import listening
from tests.support.client import Client


@contextlib.contextmanager
def vllm_server(folder: Path, dtype: str, threads: int) -> Iterator[Client]:
    """Its own processes talk over sockets on any interface, so run it where there is only loopback."""
    cores = sorted(os.sched_getaffinity(0))[:threads]
    environment = os.environ | {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
    }
    options = f"--host 127.0.0.1 --port {{port}} --dtype {dtype} --max-model-len 4096 --max-num-seqs 16"
    command = "vllm", "serve", str(folder), *options.split()
    with listening(*command, env=environment, stderr=subprocess.DEVNULL) as (url, _):
        yield Client(url)
