"""A connector is found by its entry point, and made from the spec's options."""

from importlib.metadata import entry_points

from pydantic import ValidationError

from disagg_core import spec
from disagg_core.errors import Reason, WorkerError
from disagg_worker.connectors import Connector


def make_connector(wanted: spec.Connector, role: spec.Role) -> Connector:
    field = f"spec.{role}.kvCache.connector"
    installed = entry_points(group="disagg.connectors")
    if wanted.name not in installed.names:
        names = ", ".join(sorted(installed.names))
        problem = f"{field}.name: no connector {wanted.name} is installed, only {names}."
        raise WorkerError(Reason.INVALID_SPEC, problem)
    try:
        connector: Connector = installed[wanted.name].load()(wanted.options)
    except ValidationError as error:
        problems = (
            ".".join(map(str, [field, "options", *each["loc"]]))
            + f": {each['msg'].removeprefix('Value error, ')}."
            for each in error.errors()
        )
        raise WorkerError(Reason.INVALID_SPEC, " ".join(problems)) from None
    except Exception as error:
        # The connector's store may only be down, so only a ValueError counts as incurable.
        reason = Reason.INVALID_SPEC if isinstance(error, ValueError) else Reason.CRASHED
        raise WorkerError(reason, f"{field}: {wanted.name} could not start: {error!s:.500}") from error
    return connector
