"""What all commands share in how they print and exit."""

import sys
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text
from yarl import URL

from disagg_core.manifest import MAX_BYTES, ManifestError, load
from disagg_core.spec import DisaggDeployment
from disagg_core.supervision.policy import Event
from disagg_core.worker_status import GateResult

DEFAULT_URL = "http://127.0.0.1:8000"
EXIT_USAGE = 2
EXIT_FAILED = 3


def console(*, stderr: bool = False) -> Console:
    """Users' text stays text, and a command stays on one line."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def fail(message: str, code: int = EXIT_USAGE) -> NoReturn:
    console(stderr=True).print(Text.assemble(("error: ", "bold red"), message))
    raise typer.Exit(code)


def base_url(text: str) -> str:
    """A server's address as people give it: with or without the scheme, /v1 or a last slash."""
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError as error:
        fail(f"{text} is not a URL: {error}")
    if url.scheme not in ("http", "https") or not url.host:
        fail(f"{text} is not an http or https URL")
    return str(url).rstrip("/").removesuffix("/v1")


def show_event(out: Console, event: Event) -> None:
    out.print(
        Text.assemble((f"{event.reason}: ", "bold red" if event.warning else "bold green"), event.message)
    )


def describe_result(result: GateResult) -> str:
    times = result.step_milliseconds
    return (
        f"Fill gate: {result.batch_size} requests in {result.fill_seconds:g} s, then {result.steps} steps at "
        f"{result.decode_tokens_per_second:g} tokens/s (p50 {times.p50:.1f} ms, p99 {times.p99:.1f} ms)."
    )


def read_manifests(file: str) -> list[DisaggDeployment]:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).open("rb") as source:
            return load(source.read(MAX_BYTES + 1))
    except OSError as error:
        fail(f"{file}: {error.strerror}")
    except ManifestError as error:
        fail(f"{'standard input' if file == '-' else file}: {error}")


def read_manifest(file: str) -> DisaggDeployment:
    first, *others = read_manifests(file)
    if others:
        names = ", ".join(manifest.metadata.name for manifest in [first, *others])
        fail(f"this command runs one deployment, and the file has several: {names}")
    return first
