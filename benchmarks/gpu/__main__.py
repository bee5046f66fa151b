"""Prints the named parts of the GPU's table, or all of them. A row that fails does not stop the others."""

import sys
import traceback

import torch

from benchmarks.gpu import kernels, serving, steps, sweep
from benchmarks.pairs import heading

PARTS = {
    "steps": steps.rows,
    "kernels": kernels.rows,
    "router": serving.through_the_router,
    "sweep": sweep.rows,
    "transformers": serving.beside_transformers,
}

if __name__ == "__main__":
    heading(torch.cuda.get_device_name())
    failed = False
    for name in sys.argv[1:] or PARTS:
        for work, measure in PARTS[name]():
            try:
                measure(work)
            except Exception as error:
                traceback.print_exc()
                print(f"| {work} | failed: {type(error).__name__} | | | | |", flush=True)
                failed = True
        torch.cuda.empty_cache()
    sys.exit(failed)
