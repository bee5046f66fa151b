"""A group's front and the agents in its other pods exchange these messages, as JSON on a WebSocket."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Literal, TypeVar

from aiohttp import ClientWebSocketResponse, web
from pydantic import TypeAdapter

from disagg_core.worker_status import Fault
from disagg_worker.engine.messages import Exited, Heartbeat, Joined, Loading, Turned

T = TypeVar("T")

AGENT_ROUTE = "/group/agent"
LINK_ROUTE = "/group/link"
LINK_HEADERS = {"Connection": "Upgrade", "Upgrade": "disagg-plans"}

FollowerUpdate = Loading | Joined | Turned | Heartbeat | Exited | Fault


@dataclass(slots=True)
class Begin:
    """Every pod has joined, so each starts its ranks."""

    incarnation: str
    store_port: int


@dataclass(slots=True)
class Readiness:
    """A follower is ready when its worker is, so that a disruption budget counts whole groups."""

    ready: bool


@dataclass(slots=True)
class FromRank:
    rank: int
    update: FollowerUpdate


ToAgent = Begin | Readiness | Literal["dumpStacks", "kill"]
FromAgent = FromRank | Literal["drain"]

TO_AGENT: TypeAdapter[ToAgent] = TypeAdapter(ToAgent)
FROM_AGENT: TypeAdapter[FromAgent] = TypeAdapter(FromAgent)


async def send_each(
    outbox: asyncio.Queue[T], adapter: TypeAdapter[T], socket: web.WebSocketResponse | ClientWebSocketResponse
) -> None:
    """Sends the outbox's messages in order, until the socket closes."""
    with contextlib.suppress(ConnectionError):
        while True:
            await socket.send_bytes(adapter.dump_json(await outbox.get()))
