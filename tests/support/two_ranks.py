"""Several checkpoints on two real ranks, for the price of starting the two processes once."""

import pickle
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from disagg_worker.model.shard import Shard
from tests.support.engine import Stepper, load, native
from tests.support.processes import ROOT, clean_environment


def answers_of_two_ranks(folders, prompt, count, scratch, backend="native"):
    """Returns each folder's tokens, with their logprobs."""
    (scratch / "question").write_bytes(pickle.dumps((folders, prompt, count, backend)))
    environment = clean_environment(GLOO_SOCKET_IFNAME="lo", TRITON_INTERPRET="1")
    command = [sys.executable, "-m", __name__, scratch]
    ranks = [subprocess.Popen([*command, rank], cwd=ROOT, env=environment) for rank in "01"]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return pickle.loads((scratch / "answers").read_bytes())


def _run(scratch, rank):
    folders, prompt, count, name = pickle.loads((scratch / "question").read_bytes())
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    backend = native()
    if name == "triton":
        from disagg_worker.kernels.triton.backend import TritonBackend

        backend = TritonBackend(processors=1)
    models = (load(folder, backend, shard=Shard(rank, 2)) for folder in folders)
    answers = [Stepper(model).answers([prompt], count)[0] for model in models]
    if rank == 0:
        (scratch / "answers").write_bytes(pickle.dumps(answers))
    dist.destroy_process_group()


if __name__ == "__main__":
    _run(Path(sys.argv[1]), int(sys.argv[2]))
