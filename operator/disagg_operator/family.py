"""One deployment's children as they are, and making them what they should be."""

from disagg_core.errors import Reason
from disagg_core.spec import GROUP, KIND, VERSION
from disagg_core.worker_status import Fault
from disagg_operator import labels
from disagg_operator.api import Api, ApiError, Json
from disagg_operator.render import digest

_Key = tuple[str, str]


class Family:
    def __init__(self, api: Api, name: str) -> None:
        self._api, self._name = api, name
        self._children: dict[_Key, Json] = {}
        self._applied: dict[_Key, tuple[str, str]] = {}
        self._refused: dict[_Key, tuple[str, Fault]] = {}
        self.pods: list[Json] = []

    @property
    def deployments(self) -> list[Json]:
        return [child for child in self._children.values() if child["kind"] == "Deployment"]

    async def read(self) -> None:
        selector = f"{labels.DEPLOYMENT}={self._name}"
        # Deployments before pods: a rollout that they call finished then has no pod that is not listed.
        deployments = await self._api.list("Deployment", labelSelector=f"{selector},{labels.COMPONENT}")
        services = await self._api.list("Service", labelSelector=selector)
        self._children = {_key(child): child for child in deployments + services}
        self.pods = await self._api.list(
            "Pod", labelSelector=f"{selector},{labels.COMPONENT} in (ctx,gen,router)"
        )

    async def converge(self, owner: Json, wanted: list[Json]) -> Fault | None:
        """Writes only what has changed, on either side. Stops at the first child that is refused."""
        metadata = owner["metadata"]
        reference = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": KIND,
            "name": self._name,
            "uid": metadata["uid"],
        }
        for key in self._children.keys() - set(map(_key, wanted)):
            if _owned(self._children[key], metadata["uid"]):
                await self._api.delete(self._children[key])
            del self._children[key]
        for child in wanted:
            child["metadata"]["ownerReferences"] = [reference | {"controller": True}]
            attempt = f"{metadata['generation']}/{digest(child)}"
            refused, fault = self._refused.get(_key(child), (None, None))
            if (
                refused != attempt
                and (fault := await self._apply(child, metadata["uid"]))
                and fault.reason.incurable
            ):
                self._refused[_key(child)] = attempt, fault
            if fault:
                return fault
        return None

    async def _apply(self, child: Json, owner: str) -> Fault | None:
        key = kind, name = _key(child)
        actual = self._children.get(key)
        if actual and self._applied.get(key) == (digest(child), _version(actual)):
            return None
        if not actual and (other := await self._api.get(kind, name)) and not _owned(other, owner):
            problem = f"Another {kind} is named {name}. Use another name, or delete it and raise spec.retry."
            return Fault(reason=Reason.INVALID_SPEC, message=problem)
        try:
            actual = self._children[key] = await self._api.apply(child)
        except ApiError as error:
            # A field that the schema does not know comes back as a 500.
            invalid = error.status in (400, 422) or "failed to create typed patch object" in error.message
            if not invalid and error.status != 403:
                raise
            problem = f"The API server refused the {kind} {name}: {error.message[:1000]}"
            return Fault(reason=Reason.INVALID_SPEC if invalid else Reason.POD_NOT_STARTED, message=problem)
        self._applied[key] = digest(child), _version(actual)
        return None


def _key(child: Json) -> _Key:
    return child["kind"], child["metadata"]["name"]


def _version(child: Json) -> str:
    """Changes with all that we apply, and not with a status."""
    metadata = child["metadata"]
    return digest(
        {"spec": child["spec"]} | {key: metadata.get(key) for key in ("uid", "labels", "ownerReferences")}
    )


def _owned(child: Json, owner: str) -> bool:
    return any(reference["uid"] == owner for reference in child["metadata"].get("ownerReferences", ()))
