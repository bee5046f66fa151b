"""What all commands share in how they print and exit."""

import sys
from pathlib import Path
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from disagg_core.manifest import MAX_BYTES, ManifestError, load
from disagg_core.spec import DisaggDeployment
from disagg_core.supervision.policy import Event

EXIT_USAGE = 2
EXIT_FAILED = 3


def console(*, stderr: bool = False) -> Console:
    """Users' text stays text, and a command stays on one line."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def fail(message: str, code: int = EXIT_USAGE) -> NoReturn:
    console(stderr=True).print(Text.assemble(("error: ", "bold red"), message))
    raise typer.Exit(code)


def show_event(out: Console, event: Event) -> None:
    out.print(
        Text.assemble((f"{event.reason}: ", "bold red" if event.warning else "bold green"), event.message)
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
