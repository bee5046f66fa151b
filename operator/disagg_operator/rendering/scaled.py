"""This module applies the autoscaler's last decision to what is rendered."""

from disagg_core.planning.forecast import Layout
from disagg_core.spec import DisaggDeployment
from disagg_core.supervision.status import Status


def as_scaled(
    manifest: DisaggDeployment, status: Status, generation: int
) -> tuple[DisaggDeployment, Layout | None]:
    """This returns the manifest to render, and the roles' counts if the built-in autoscaler sets them."""
    spec = manifest.spec
    if not status.autoscale:
        return manifest, None
    layout = status.autoscale.layout
    if not spec.autoscale:
        # Autoscaling has just been turned off, so nothing would raise a role from zero any more.
        return manifest, Layout(max(1, layout.ctx), max(1, layout.gen))
    if status.finished and status.observed_generation == generation:
        # No worker will be woken, so the routers must refuse requests and not hold them.
        awake = spec.autoscale.model_copy(update={"min_workers": max(1, spec.autoscale.min_workers)})
        spec = spec.model_copy(update={"autoscale": awake})
        return manifest.model_copy(update={"spec": spec}), layout
    return manifest, layout
