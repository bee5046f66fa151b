"""Argo CD's own controller and repo server, as processes beside the test cluster."""

import contextlib
import json
import shutil
import socket
import subprocess

from tests.support.cluster import NAMESPACE, kubectl
from tests.support.processes import ROOT, clean_environment, free_port, wait_until

ARGO_NAMESPACE = "argocd"
_IN_ITS_NAMESPACE = f"--namespace={ARGO_NAMESPACE}"
_IN_CLUSTER = "https://kubernetes.default.svc"


def is_installed():
    return bool(shutil.which("argocd") and shutil.which("redis-server"))


def _crd(kind):
    """Argo's programs come without their CRDs, and need no more of one than this."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "argoproj.io",
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    metadata = {"name": f"{plural}.argoproj.io"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": metadata,
        "spec": spec,
    }


def _apply(api_version, kind, name, **fields):
    metadata = {"name": name, "labels": {"app.kubernetes.io/part-of": "argocd"}}
    thing = {"apiVersion": api_version, "kind": kind, "metadata": metadata} | fields
    kubectl("apply", _IN_ITS_NAMESPACE, "-f-", stdin=thing)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def argo_cd(folder):
    """Yields an application that follows a new Git repository in `folder`, and syncs by itself."""
    crds = {"apiVersion": "v1", "kind": "List", "items": [_crd("Application"), _crd("AppProject")]}
    with contextlib.ExitStack() as stack:

        def start(name, *command):
            own = {
                "ARGOCD_BINARY_NAME": name,
                "ARGOCD_GPG_ENABLED": "false",
                "ARGOCD_FAKE_IN_CLUSTER": "true",
            }
            environment = clean_environment(TMPDIR=str(folder), **own)
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        kubectl("apply", "-f-", stdin=crds)
        stack.callback(kubectl, "delete", "-f-", stdin=crds)
        kubectl("wait", "--for=condition=Established", "-f-", stdin=crds)
        kubectl("create", "namespace", ARGO_NAMESPACE)
        stack.callback(kubectl, "delete", "namespace", ARGO_NAMESPACE)
        check = (ROOT / "examples/argocd/health.lua").read_text()
        settings = {"resource.customizations.health.disagg.dev_DisaggDeployment": check}
        _apply("v1", "ConfigMap", "argocd-cm", data=settings)
        _apply("v1", "Secret", "argocd-secret", stringData={"server.secretkey": "test"})
        anywhere = {"sourceRepos": ["*"], "destinations": [{"server": "*", "namespace": "*"}]}
        _apply("argoproj.io/v1alpha1", "AppProject", "default", spec=anywhere)
        redis, repos = free_port(), free_port()
        start("redis", "redis-server", "--bind", "127.0.0.1", "--port", str(redis), "--save", "")
        wait_until(lambda: _listens(redis))
        shared = ("argocd", f"--redis=127.0.0.1:{redis}")
        server = (f"--port={repos}", f"--metrics-port={free_port()}", "--address=127.0.0.1", "--disable-tls")
        start("argocd-repo-server", *shared, *server)
        wait_until(lambda: _listens(repos))
        client = (
            f"--repo-server=127.0.0.1:{repos}",
            "--repo-server-plaintext",
            f"--metrics-port={free_port()}",
        )
        start(
            "argocd-application-controller", *shared, *client, _IN_ITS_NAMESPACE, "--persist-resource-health"
        )
        yield Application(folder / "repository")


class Application:
    def __init__(self, repository):
        self._repository = repository
        repository.mkdir()
        self._git("init", "--initial-branch=main")

    def push(self, document):
        """Commits the manifest, and returns once Argo CD has synced that commit."""
        (self._repository / "model.yaml").write_text(json.dumps(document))
        self._git("add", ".")
        self._git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--message=Change")
        spec = {
            "project": "default",
            "source": {"repoURL": self._repository.as_uri(), "path": ".", "targetRevision": "main"},
            "destination": {"server": _IN_CLUSTER, "namespace": NAMESPACE},
            "syncPolicy": {"automated": {"selfHeal": True, "prune": True}},
        }
        _apply("argoproj.io/v1alpha1", "Application", "model", spec=spec)
        self.refresh()
        synced = {"status": "Synced", "revision": self._git("rev-parse", "HEAD")}
        wait_until(lambda: self.status().get("sync", {}).items() >= synced.items(), 120, self.status, pause=1)

    def refresh(self):
        """Returns once Argo CD has compared Git and the cluster anew."""
        kubectl(
            "annotate",
            _IN_ITS_NAMESPACE,
            "application/model",
            "argocd.argoproj.io/refresh=hard",
            "--overwrite",
        )
        wait_until(
            lambda: "argocd.argoproj.io/refresh" not in self._get()["metadata"]["annotations"], pause=0.5
        )

    def status(self):
        return self._get().get("status", {})

    def wait_health(self, health):
        """Returns what Argo CD says of the deployment."""
        wait_until(lambda: self.status()["health"]["status"] == health, 240, self.status, pause=1)
        [resource] = self.status()["resources"]
        return resource["health"]["message"]

    def _get(self):
        return json.loads(kubectl("get", _IN_ITS_NAMESPACE, "application/model", "--output=json"))

    def _git(self, *arguments):
        return subprocess.check_output(["git", *arguments], cwd=self._repository, text=True).strip()
