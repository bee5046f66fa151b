import subprocess
import sys
import sysconfig

import pytest

from tests.support.manifests import manifest
from tests.support.processes import ROOT
from tests.support.released import has_history
from tests.support.up import Up


def built_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder], cwd=ROOT, check=True)
    [wheel] = folder.glob("*.whl")
    assert wheel.name.endswith("py3-none-any.whl")
    return wheel


def git_url(_):
    """pip builds the same wheel from it."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, pytest.param(git_url, marks=pytest.mark.long)])
def test_an_install_serves_on_the_native_kernels_outside_the_checkout(tiny, reference, tmp_path, source):
    """It borrows this environment's dependencies as a plain path, which leaves the editable install out."""
    if source is not built_wheel and not has_history():
        pytest.skip("this checkout lacks git's history")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python"]
    subprocess.run([*pip, "install", "--no-deps", source(tmp_path)], check=True)
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (site / "disagg_cli/bench/report.html").exists()
    with Up(
        manifest(tiny), command=[tmp_path / "venv/bin/disagg"], cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path)
    ) as up:
        up.assert_clean(reference)
        assert [worker["backend"] for worker in up.workers()] == ["native"] * 2
        assert up.worker("gen")["kvBytesRead"] > 0
