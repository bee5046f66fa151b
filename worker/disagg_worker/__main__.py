"""A worker's front process."""

import asyncio
import signal
import sys
import uuid

import aiohttp
import uvloop
from aiohttp import web

from disagg_core import process
from disagg_core.settings import WorkerSettings
from disagg_worker.front.engine_process import EngineProcess
from disagg_worker.front.routes import Routes
from disagg_worker.front.worker import Worker


async def serve(settings: WorkerSettings) -> int:
    incarnation = uuid.uuid4().hex
    engine = await EngineProcess.start(incarnation)
    worker = Worker(settings, incarnation, engine)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, worker.drain)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as tasks:
        application = Routes(worker, session).application()
        runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        # `disagg up` keeps the port bound between restarts, so that nothing else takes it.
        await web.TCPSite(runner, settings.host or None, settings.port, backlog=4096, reuse_port=True).start()
        tasks.create_task(worker.listen())
        watching = tasks.create_task(worker.watch())
        code = await worker.exit_code
        watching.cancel()
        await runner.cleanup()
        engine.kill()
    return code


def main() -> None:
    settings = WorkerSettings.from_environment()
    process.begin(settings.name)
    sys.exit(uvloop.run(serve(settings)))


if __name__ == "__main__":
    main()
