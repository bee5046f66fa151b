import subprocess
import sys

import pytest

from tests.support.processes import ROOT, clean_environment

pytest.importorskip("triton")


def test_the_gpu_benchmark_runs_through_on_toy_shapes():
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse"]
    table = subprocess.check_output(command, cwd=ROOT, env=clean_environment(TRITON_INTERPRET="1", PAIRS="1"))
    assert table.count(b" to ") == 7
