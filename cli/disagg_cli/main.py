"""The commands and their options. Each imports what it needs, so that the others start quickly."""

import asyncio
import json
from typing import TYPE_CHECKING, Annotated

import typer
import yaml

from disagg_cli.terminal import console, fail, read_manifest, read_manifests
from disagg_core.spec import Device, DisaggDeployment
from disagg_operator.pod_template import Defaults
from disagg_operator.render import children

if TYPE_CHECKING:
    from disagg_cli.local.deployment import LocalDeployment

app = typer.Typer(
    help="Serve language models with prefill and decode on separate workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[str, typer.Option("--file", "-f", help="A manifest, or - for standard input.")]


@app.command()
def up(
    file: File,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The router's port. 0 takes a free one.")
    ] = 8000,
) -> None:
    """Run a manifest as local processes, on loopback."""
    from disagg_cli.up import up

    raise typer.Exit(asyncio.run(up(_local(read_manifest(file), port), console())))


@app.command()
def validate(file: File) -> None:
    """Check a manifest. Needs no cluster."""
    for manifest in read_manifests(file):
        console().print(f"{manifest.metadata.name} is valid.")


@app.command()
def render(
    file: File,
    image: Annotated[str, typer.Option(help="The router's image.")] = Defaults.image,
    worker_image: Annotated[str, typer.Option(help="Unless spec.image is set.")] = Defaults.worker_image,
    device: Annotated[Device, typer.Option(help="Unless spec.device is set.")] = Defaults.device,
) -> None:
    """Print the Kubernetes objects that the operator makes of a manifest. Needs no cluster."""
    defaults = Defaults(image=image, worker_image=worker_image, device=device)
    objects = [child for manifest in read_manifests(file) for child in children(manifest, defaults)]
    unshared = json.loads(json.dumps(objects, default=str))  # or YAML would use anchors
    typer.echo(yaml.safe_dump_all(unshared, sort_keys=False), nl=False)


def _local(manifest: DisaggDeployment, port: int, log: int | None = None) -> "LocalDeployment":
    from importlib.util import find_spec

    from disagg_cli.local.deployment import LocalDeployment, without_ctx

    if not find_spec("torch"):
        fail("running workers needs the worker extra: pip install 'disagg[worker]'")
    if not manifest.spec.initial_replicas("gen"):
        fail("spec.gen.replicas is 0, so nothing could serve")
    if aggregated := without_ctx(manifest.spec):
        if manifest.spec.fill_gate:
            fail("NIXL runs only on Linux, so a fill gate needs spec.fillGate.skipContext here")
        console().print("NIXL runs only on Linux, so this serves aggregated: GEN prefills for itself.")
        manifest = manifest.model_copy(update={"spec": aggregated})
    try:
        return LocalDeployment(manifest, port, log)
    except OSError as error:
        fail(f"port {port}: {error.strerror}. Choose another with --port.", 1)
