"""The root filesystem is read-only, so a disk connector's folder gets a volume if it is not on one."""

from pathlib import PurePosixPath

from disagg_core.record import Json
from disagg_core.spec import KVCache
from disagg_operator.labels import WORKER_CONTAINER


def cache_volume(cache: KVCache, template: Json) -> Json:
    """This returns a patch for the pod template, which is empty if no volume is needed."""
    connector = cache.connector
    path = str(connector.options.get("path")) if connector and connector.name == "disk" else ""
    if not path.startswith("/") or any(map(PurePosixPath(path).is_relative_to, _mounts(template))):
        return {}
    worker = {"name": WORKER_CONTAINER, "volumeMounts": [{"name": "kv-cache", "mountPath": path}]}
    return {"spec": {"containers": [worker], "volumes": [{"name": "kv-cache", "emptyDir": {}}]}}


def _mounts(template: Json) -> list[str]:
    try:
        containers = template["spec"]["containers"]
        [worker] = [each for each in containers if each.get("name") == WORKER_CONTAINER]
        return [str(mount["mountPath"]) for mount in worker["volumeMounts"]]
    except (AttributeError, LookupError, TypeError, ValueError):
        # A malformed template gets no patch, and the API server reports what is wrong with it.
        return ["/"]
