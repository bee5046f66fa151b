"""This module asks a worker or a router for its status."""

from typing import TypeVar

import aiohttp
from pydantic import ValidationError

from disagg_core.record import Record

R = TypeVar("R", bound=Record)
UNANSWERED = (aiohttp.ClientError, OSError, ValidationError)  # a timeout is an OSError


async def fetch_status(
    session: aiohttp.ClientSession, url: str, kind: type[R], timeout: float = 1, route: str = "status"
) -> R | None:
    """Returns the parsed answer, or None if no valid one comes in time."""
    try:
        async with session.get(f"{url}/{route}", timeout=aiohttp.ClientTimeout(timeout)) as response:
            return kind.model_validate_json(await response.read())
    except UNANSWERED:
        return None
