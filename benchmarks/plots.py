"""The pictures of docs/performance.md."""

import contextlib
from collections.abc import Iterator

import matplotlib as mpl
from matplotlib.figure import Figure

from tests.support.processes import ROOT


@contextlib.contextmanager
def figure(name: str) -> Iterator[Figure]:
    style = {
        "svg.fonttype": "none",
        "svg.hashsalt": name,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with mpl.rc_context(style):
        yield (drawn := Figure((7.5, 2.8), layout="constrained"))
        drawn.savefig(ROOT / f"docs/images/{name}.svg", metadata={"Date": None, "Creator": None})
