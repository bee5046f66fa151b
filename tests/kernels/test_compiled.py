import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import ROOT, clean_environment

pytest.importorskip("triton")

# What one block may use, from the CUDA programming guide. sm_80 is held to what sm_86 has.
SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
SPILLED_BYTES = {80: 96, 89: 96, 90: 0}


@pytest.fixture(scope="module")
def compiled(repeats):
    """By architecture. Each takes most of a minute of one core, so they run side by side."""

    def compile_for(architecture):
        command = [sys.executable, "-m", "tests.kernels.compile_offline", str(architecture)]
        lines = subprocess.check_output(command, env=clean_environment(), cwd=ROOT).splitlines()
        return [json.loads(line) for line in lines]

    architectures = repeats([80, 90], [80, 89, 90])
    with ThreadPoolExecutor() as threads:
        return dict(zip(architectures, threads.map(compile_for, architectures), strict=True))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("architecture", [80, pytest.param(89, marks=pytest.mark.long), 90])
def test_every_kernel_compiles_within_shared_memory_and_registers(compiled, architecture):
    kernels = compiled[architecture]
    names = {"_rms_norm", "_activate", "_rope_and_write", "_attention", "_merge", "_sample", "_logprobs"}
    names |= {"_choose", "_sort", "_product", "_combine"}
    names |= {"_wide_norm", "_gate", "_soft_cap", "_write_latent", "_convolve", "_scan"}
    assert {kernel["kernel"] for kernel in kernels} == names
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[architecture]] == []
    assert [kernel for kernel in kernels if kernel["stack"] > SPILLED_BYTES[architecture]] == []
    # Routing reads a few numbers for each token, which are too few for wide loads.
    narrow_loads = {kernel["kernel"] for kernel in kernels if kernel["half"] and not kernel["wide_loads"]}
    assert narrow_loads <= {"_choose", "_sort"}
    products = [kernel for kernel in kernels if kernel["kernel"] == "_product" and kernel["half"]]
    assert all(kernel["tensor_cores"] for kernel in products)
    attention = [kernel for kernel in kernels if kernel["kernel"] == "_attention" and kernel["half"]]
    assert all(kernel["tensor_cores"] for kernel in attention)
    for kernel in attention:
        two_buffers = (
            2 * kernel["keys"] * kernel["head_size"] * kernel["kv_bytes"] * (1 if kernel["latent"] else 2)
        )  # of K and V
        assert kernel["queries"] > 32 or kernel["shared"] >= two_buffers, kernel
