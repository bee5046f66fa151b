"""Real workers and routers with no supervisor, and a proxy in front of each worker."""

import subprocess
import tempfile
from pathlib import Path

from disagg_cli.local.slot import reserve_port
from disagg_core import process
from disagg_core.manifest import parse
from disagg_core.settings import router_settings, worker_settings
from tests.support.client import Client
from tests.support.processes import clean_environment
from tests.support.proxy import Proxy
from tests.support.up import manifest


class Member(Client):
    def __init__(self, module, make_settings, log):
        self._holder = reserve_port()
        self.port = self._holder.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{self.port}")
        self._module, self._log, self._settings = module, log, make_settings(self.port)
        self.name = self._settings.name
        self.launch()

    def launch(self):
        environment = clean_environment(UCX_NET_DEVICES="lo", **self._settings.to_environment())
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                process.module_command(self._module), env=environment, stdout=log, stderr=log
            )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def blocks(self, kind):
        return self.status()["blocks"][kind]

    def close(self):
        self.kill()
        self._holder.close()


class Rig(Client):
    def __init__(self, folder, roles=("ctx", "gen"), variants=None, **spec):
        """`variants` has, by a worker's place in `roles`, the parts of the spec in which it differs."""
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._spec = parse(manifest(folder, **spec)).spec
        self.members, self._routers = [], []
        for index, role in enumerate(roles):
            own = parse(manifest(folder, **spec | (variants or {}).get(index, {}))).spec
            self._add_worker(own, role, f"{role}-{roles[:index].count(role)}", len(roles))
        self.ctx, self.gen = (
            self.members[roles.index(role)] if role in roles else None for role in ("ctx", "gen")
        )
        self.router = self.add_router()
        super().__init__(self.router.url)

    def _add_worker(self, spec, role, name, workers):
        def settings(port):
            return worker_settings(spec, role, name=name, port=port, local_workers=workers)

        member = Member("disagg_worker", settings, self._log)
        member.proxy = Proxy(member.port)
        self.members.append(member)

    def add_router(self):
        def settings(port):
            return router_settings(self._spec, name="router", port=port, worker_urls=urls)

        urls = [member.proxy.url for member in self.members]
        self._routers.append(Member("disagg_router", settings, self._log))
        return self._routers[-1]

    @property
    def log(self):
        return self._log.read_text()

    def __enter__(self):
        try:
            self.wait_serving(len(self.members))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for member in self._routers + self.members:
            member.close()
        for member in self.members:
            member.proxy.close()
        log = self.log
        self._folder.cleanup()
        print(log[-8000:])  # shown if the test has failed
        assert "Traceback" not in log
