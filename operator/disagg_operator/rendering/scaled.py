"""What the autoscaler's last decision means for a deployment's children."""

from disagg_core.planning.forecast import Layout
from disagg_core.spec import DisaggDeployment
from disagg_core.supervision.status import Status


def as_scaled(
    manifest: DisaggDeployment, status: Status, generation: int
) -> tuple[DisaggDeployment, Layout | None]:
    """Returns the manifest to render, and the counts of the roles if they are ours to set."""
    spec = manifest.spec
    if not status.autoscale:
        return manifest, None
    layout = status.autoscale.layout
    if not spec.autoscale:  # it has just been removed, and nothing would raise a role from zero any more
        return manifest, Layout(max(1, layout.ctx), max(1, layout.gen))
    if status.finished and status.observed_generation == generation:
        # No worker will be woken, so the routers must refuse requests and not hold them.
        awake = spec.autoscale.model_copy(update={"min_workers": max(1, spec.autoscale.min_workers)})
        return manifest.model_copy(update={"spec": spec.model_copy(update={"autoscale": awake})}), layout
    return manifest, layout
