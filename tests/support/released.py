"""The first release's own code, out of git's history, to run beside today's."""

import functools
import os
import subprocess
import tempfile

from tests.support.processes import ROOT

COMMIT = "b80d9d8"
PARTS = ["cli", "core", "operator", "router", "worker"]


def has_history():
    return subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True).returncode == 0


@functools.cache
def _checkout():
    folder = tempfile.TemporaryDirectory()
    archive = subprocess.check_output(["git", "archive", COMMIT, *PARTS], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder.name], input=archive, check=True)
    return folder


def released_environment():
    """With these variables, a process imports that release in place of this checkout."""
    return {"PYTHONPATH": os.pathsep.join(f"{_checkout().name}/{part}" for part in PARTS)}
