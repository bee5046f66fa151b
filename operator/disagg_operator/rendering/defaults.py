"""The Helm chart sets these defaults for every deployment."""

import os
from typing import Any, Self

from disagg_core.record import Record
from disagg_core.spec import Device


class Defaults(Record):
    image: str = "disagg:0.1.0"
    worker_image: str = "disagg-worker:0.1.0"
    pull_policy: str = "IfNotPresent"
    device: Device = "cuda"
    cluster_assigns_user: bool = False
    router_pod: dict[str, Any] = {}
    worker_pod: dict[str, Any] = {}
    """`router_pod` and `worker_pod` are fields of a pod's spec, which the user's `podTemplate` overrides."""
    own_account: tuple[str, str] | None = None
    """This holds the operator's namespace and the name of its service account."""

    @classmethod
    def from_environment(cls) -> Self:
        return cls.model_validate_json(os.environ.get("DISAGG_DEFAULTS", "{}"))
