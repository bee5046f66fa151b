"""This module starts the operator process."""

import asyncio
import os

import aiohttp
import prometheus_client

from disagg_core import process
from disagg_operator.api import Api, connect
from disagg_operator.reconciling.metrics import Deployments
from disagg_operator.reconciling.watcher import Watcher


async def main() -> None:
    process.begin("operator")
    connector = aiohttp.TCPConnector(limit=0)  # frozen workers must not use up the connections
    async with await connect() as kubernetes, aiohttp.ClientSession(connector=connector) as session:
        watcher = Watcher(Api(kubernetes, os.environ.get("DISAGG_NAMESPACE") or None), session)
        if port := os.environ.get("DISAGG_METRICS_PORT"):
            prometheus_client.REGISTRY.register(Deployments(watcher.running))
            prometheus_client.start_http_server(int(port))
        resyncing = asyncio.create_task(watcher.resync())
        await watcher.watch()
        resyncing.cancel()


if __name__ == "__main__":
    asyncio.run(main())
