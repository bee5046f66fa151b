"""A manifest with some of its spec changed."""

from typing import Any

from disagg_core.manifest import parse
from disagg_core.spec import DisaggDeployment
from disagg_operator.rendering.merge import merge


def amended(manifest: DisaggDeployment, spec: dict[str, Any]) -> DisaggDeployment:
    return parse(merge(manifest.model_dump(), {"spec": spec}))
