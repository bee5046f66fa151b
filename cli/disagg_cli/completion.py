"""This module reads an OpenAI server's response, streamed or not."""

import json
from collections.abc import AsyncIterator

import aiohttp

from disagg_core.record import Json


class Refusal(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code = code
        self.message = message


async def chunks(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    """Yields a stream's chunks, or a whole response as one. An error in either raises a Refusal."""
    if response.content_type != "text/event-stream":
        yield _chunk(await response.read(), response.status)
        return
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield _chunk(data, response.status)


def _chunk(data: bytes, status: int) -> Json:
    try:
        chunk = dict(json.loads(data))
    except (ValueError, TypeError):
        raise Refusal(f"http_{status}", f"not a JSON object: {data[:200]!r}") from None
    error = chunk.get("error") or (chunk if status >= 400 else None)
    if isinstance(error, dict):
        raise Refusal(str(error.get("code") or f"http_{status}"), str(error.get("message", error)))
    if error:
        raise Refusal(f"http_{status}", str(error))
    return chunk
