"""The router on uvicorn, with a drain that leaves no stream without an ending."""

import asyncio
import gc
import signal
import socket
import sys
import time
from types import FrameType

import aiohttp
import uvicorn

from disagg_core import credentials
from disagg_core.errors import Code, RequestError
from disagg_core.settings import RouterSettings
from disagg_router.app import create_app
from disagg_router.protocol import BoundedProtocol
from disagg_router.service import Service
from disagg_router.workers.dispatcher import Dispatcher
from disagg_router.workers.pool import Pool

_KEEP_ALIVE_SECONDS = 620  # longer than clients and proxies keep an idle connection, so they close it first
_QUIET_SECONDS = 0.5
_SWITCH_SECONDS = 0.0002  # beside a busy thread, the event loop waits this long after each system call


class _Server(uvicorn.Server):
    def __init__(self, service: Service, settings: RouterSettings) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._service, self._drain_seconds = service, settings.drain_seconds
        self._deadline: float | None = None
        self._last_busy = 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM drains. SIGINT ends the running requests at once, with an error."""
        deadline = time.monotonic() + (self._drain_seconds if sig == signal.SIGTERM else 0)
        self._deadline = min(deadline, self._deadline or deadline)

    async def on_tick(self, counter: int) -> bool:
        """Connections stay open until all is quiet, since a close could cross a client's next request."""
        service, now = self._service, time.monotonic()
        if self._deadline is not None:
            if not service.leaving or service.exchanges:
                service.leaving, self._last_busy = True, now
                for listener in self.servers:
                    listener.close()
            if now >= self._deadline:
                self._end_requests()
            self.should_exit = now >= min(self._deadline, self._last_busy + _QUIET_SECONDS)
        return await super().on_tick(counter)

    def _end_requests(self) -> None:
        problem = "The router is shutting down, and can wait no longer (spec.recovery.drainSeconds)."
        for exchange in self._service.exchanges:
            exchange.stop(RequestError(Code.NO_WORKERS, problem))


async def serve(settings: RouterSettings) -> None:
    keys = credentials.keys_in(credentials.API_KEY) if settings.needs_api_key else []
    both = not settings.host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    # `disagg up` keeps the port bound between restarts, so that nothing else takes it.
    listener = socket.create_server(
        (settings.host, settings.port), family=family, reuse_port=True, dualstack_ipv6=both
    )
    # Legs have no timeout of their own: heartbeats tell a slow worker from a lost one.
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with (
        aiohttp.ClientSession(
            connector=connector, timeout=patience, headers=credentials.worker_headers()
        ) as session,
        asyncio.TaskGroup() as tasks,
    ):
        pool = Pool(settings, session)
        server = _Server(Service(Dispatcher(settings, pool), keys), settings)
        gc.freeze()  # a full collection over transformers' objects would pause every stream
        sys.setswitchinterval(_SWITCH_SECONDS)
        following = tasks.create_task(pool.run())
        await server.serve([listener])
        following.cancel()
