"""A source reads a deployment's state from its router, or from its resource in the cluster."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import aiohttp
from pydantic import ValidationError

from disagg_cli.arguments import base_url
from disagg_cli.terminal import fail
from disagg_core.fetch import fetch_status
from disagg_core.router_status import RouterStatus
from disagg_core.spec import GROUP, KIND, NAME_PATTERN, PLURAL
from disagg_core.supervision.status import Status

_ANSWER_SECONDS = 5
_LOCAL_REMEDY = "For `disagg up`, leave the name out, or give a URL that starts with http://."
_KIND_NAMES = ("disagg", KIND.lower(), PLURAL, f"{KIND.lower()}.{GROUP}", f"{PLURAL}.{GROUP}")


@dataclass(frozen=True)
class Snapshot:
    phase: str
    """The phase is Unreachable if nothing answered."""
    message: str
    done: bool = False
    """A deployment is done when it is Ready or, with `fillGate.once`, when it has Succeeded."""
    resource: Status | None = None
    router: RouterStatus | None = None


Source = Callable[[], Awaitable[Snapshot]]


def open_source(
    target: str, namespace: str | None, *, workers: bool
) -> contextlib.AbstractAsyncContextManager[Source]:
    kind, _, name = target.strip().rpartition("/")
    if kind.lower() in ("", *_KIND_NAMES) and re.fullmatch(NAME_PATTERN, name):
        return _resource(name, namespace, workers)
    return _router(base_url(target))


@contextlib.asynccontextmanager
async def _router(url: str) -> AsyncIterator[Source]:
    async def poll() -> Snapshot:
        if not (status := await fetch_status(session, url, RouterStatus, _ANSWER_SECONDS)):
            remedy = "Start one with `disagg up`, or give its URL or, on Kubernetes, the deployment's name."
            return Snapshot("Unreachable", f"No disagg router answers at {url}. {remedy}")
        done = status.phase == ("Succeeded" if status.once else "Ready")
        problem = None if done else status.problem
        return Snapshot(status.phase, problem or url, done, router=status)

    async with aiohttp.ClientSession() as session:
        yield poll


@contextlib.asynccontextmanager
async def _resource(name: str, namespace: str | None, workers: bool) -> AsyncIterator[Source]:
    from kubernetes.aio.config import ConfigException  # This import is slow.

    from disagg_operator.api import CALL_FAILED, Api, ApiError, connect, context_namespace

    async def poll() -> Snapshot:
        try:
            resource = await api.get(KIND, name)
        except CALL_FAILED as error:
            if isinstance(error, ApiError) and error.status in (401, 403):
                fail(error.message)
            return Snapshot("Unreachable", f"The API server does not answer: {error!r}")
        if resource is None:
            remedy = f"`kubectl get disagg -A` lists all, and -n chooses the namespace. {_LOCAL_REMEDY}"
            fail(f"there is no {KIND} named {name} in the namespace {api.namespace}. {remedy}")
        status = Status.model_validate(resource.get("status", {}))
        router = None
        if workers:  # The API server's proxy reaches the Service even from outside the cluster.
            with contextlib.suppress(*CALL_FAILED, ValidationError):
                router = RouterStatus.model_validate(await api.get("Service", f"{name}:http/proxy/status"))
        if status.observed_generation != resource["metadata"]["generation"] or not status.condition:
            return Snapshot("Pending", "The operator has not seen this spec yet.", False, status, router)
        once = (resource["spec"].get("fillGate") or {}).get("once")
        done = status.phase == "Succeeded" if once else status.condition.type == "Ready"
        return Snapshot(status.phase, status.condition.message or "", done, status, router)

    try:
        client = await connect()
        namespace = namespace or context_namespace()
    except ConfigException as error:
        problem = f"{name} is taken for a resource's name, and no cluster is configured ({error})."
        fail(f"{problem} {_LOCAL_REMEDY}")
    async with client:
        api = Api(client, namespace)
        yield poll
