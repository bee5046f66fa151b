"""This module shows a comparison of layouts as a table, and as one HTML file with plots."""

from typing import NamedTuple

from rich.console import Console
from rich.table import Column, Table

from disagg_cli.bench.summary import Spread
from disagg_cli.page import render_page
from disagg_cli.plan.layouts import Comparison, Prediction

_COLUMNS = ("Meet", "TTFT p50", "p90", "ITL p50", "p90", "Busy", "Borrowed")


class Plot(NamedTuple):
    title: str
    bars: list[float]
    """Each layout has one bar."""
    target: float


def print_table(comparison: Comparison, console: Console) -> None:
    table = Table("Layout", *(Column(name, justify="right") for name in _COLUMNS), box=None)
    for each in comparison.layouts:
        table.add_row(
            _name(each), *_cells(each), style="bold" if each.layout == comparison.best.layout else None
        )
    console.print(table)
    console.print("Latencies are in ms. Busy is CTX's share of time in steps, and GEN's.\n")
    for line in _findings(comparison):
        console.print(line)


def html(comparison: Comparison) -> str:
    layouts = comparison.layouts
    targets = comparison.targets
    first_tokens = [each.time_to_first_token.p90 if each.time_to_first_token else 0 for each in layouts]
    gaps = [each.inter_token_latency.p90 if each.inter_token_latency else 0 for each in layouts]
    plots = [
        Plot(
            "Requests that meet both targets, %",
            [100 * each.attainment for each in layouts],
            targets.percentile,
        ),
        Plot("Time to first token, p90, ms", first_tokens, 1000 * targets.ttft_seconds),
        Plot("Inter-token latency, p90, ms", gaps, 1000 * targets.itl_seconds),
    ]
    return render_page(
        "plan/report.html",
        findings=_findings(comparison),
        columns=_COLUMNS,
        rows={_name(each): _cells(each) for each in layouts},
        best=_name(comparison.best),
        plots=plots,
    )


def _name(prediction: Prediction) -> str:
    return str(prediction.layout) if prediction.ctx else f"{prediction.gen} aggregated"


def _cells(prediction: Prediction) -> list[str]:
    def percentiles(spread: Spread | None) -> list[str]:
        return [f"{spread.p50:.1f}", f"{spread.p90:.1f}"] if spread else ["", ""]

    return [
        f"{prediction.attainment:.1%}",
        *percentiles(prediction.time_to_first_token),
        *percentiles(prediction.inter_token_latency),
        "/".join(f"{share:.0%}" for share in prediction.busy.values()),
        f"{prediction.borrowed:.0%}" if prediction.ctx else "",
    ]


def _findings(comparison: Comparison) -> list[str]:
    best = comparison.best
    percentile = comparison.targets.percentile
    verdict = "which meets" if 100 * best.attainment >= percentile else "although it falls short of"
    error = max(costs.error for costs in comparison.costs.values())
    return [
        f"Use {_name(best)}, {verdict} the targets' {percentile:g}%: "
        f"set spec.ctx.replicas to {best.ctx} and spec.gen.replicas to {best.gen}.",
        best.limit,
        f"The cost model was within {error:.0%} of the worker's last steps, on average.",
        *comparison.notes,
    ]
