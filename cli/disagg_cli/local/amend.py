"""This module merges changes into a manifest's spec, and validates the result."""

from typing import Any

from disagg_core.manifest import parse
from disagg_core.spec import DisaggDeployment
from disagg_operator.rendering.merge import merge


def amended(manifest: DisaggDeployment, spec: dict[str, Any]) -> DisaggDeployment:
    return parse(merge(manifest.model_dump(), {"spec": spec}))
