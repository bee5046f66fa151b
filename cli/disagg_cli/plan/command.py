"""`disagg plan` gets the workers' costs, simulates each layout and prints the comparison."""

import asyncio
from typing import Annotated

import typer

from disagg_cli.arguments import File, base_url, read_arrivals, read_manifest, runnable
from disagg_cli.terminal import console, fail

_MAX_WORKERS = 256


def plan(
    file: File,
    trace: Annotated[typer.FileBinaryRead, typer.Option(help="Azure's CSV or Mooncake's JSON Lines.")],
    workers: Annotated[int, typer.Option(min=1, max=_MAX_WORKERS, help="CTX and GEN together.")],
    speed: Annotated[float, typer.Option(min=0.001, help="How many times as fast the trace arrives.")] = 1,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="URL", help="Take the costs from this router, and start no worker."),
    ] = None,
    json_file: Annotated[
        typer.FileTextWrite | None,
        typer.Option("--json", help="A file for the figures, or -.", encoding="utf-8", lazy=False),
    ] = None,
    html_file: Annotated[
        typer.FileTextWrite | None,
        typer.Option("--html", help="A file for a report with plots.", encoding="utf-8", lazy=False),
    ] = None,
) -> None:
    """Simulate a trace on every split of some workers into CTX and GEN, and say which to use."""
    manifest = read_manifest(file)
    if not manifest.spec.targets:
        fail("layouts are judged by spec.targets. Set them, as in {ttftSeconds: 1, itlSeconds: 0.05}")
    arrivals = read_arrivals(trace, speed)
    from disagg_cli.plan import measure, report
    from disagg_cli.plan.layouts import compare
    from disagg_cli.plan.machines import machines_for

    log = console(stderr=True)
    if source:
        statuses = asyncio.run(measure.live_workers(base_url(source)))
    else:
        statuses = asyncio.run(measure.one_worker(runnable(measure.alone(manifest)), arrivals, log))
    machines, notes = machines_for(manifest.spec, statuses, arrivals)
    log.print(f"Simulating {len(arrivals)} requests over {arrivals[-1].seconds:.0f} s on each layout.")
    outcome = compare(manifest.spec, machines, arrivals, workers, notes)
    report.print_table(outcome, log if json_file and json_file.name == "<stdout>" else console())
    if json_file:
        json_file.write(outcome.model_dump_json(indent=2) + "\n")
    if html_file:
        html_file.write(report.html(outcome))
