"""The process of each pod in a worker of several: the front in the first, and an agent in the others."""

import sys

import uvloop

from disagg_core import process
from disagg_core.settings import WorkerSettings
from disagg_worker import __main__ as front
from disagg_worker.front.agent import Agent


def main() -> None:
    settings = WorkerSettings.from_environment()
    if settings.node == 0:
        front.main()
    else:
        process.begin(settings.name)
        sys.exit(uvloop.run(Agent(settings).run()))


if __name__ == "__main__":
    main()
