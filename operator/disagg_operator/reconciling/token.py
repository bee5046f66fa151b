"""A Secret holds the token that authenticates calls to a deployment's workers."""

import base64
import secrets

from disagg_core.record import Json
from disagg_core.worker_status import Fault
from disagg_operator import labels
from disagg_operator.api import Api, ApiError
from disagg_operator.reconciling.children import left_behind, name_taken, refused


class Token:
    """The operator may get and create Secrets, and not list, watch or change them."""

    def __init__(self, api: Api, name: str) -> None:
        self.value = base64.b64encode(secrets.token_hex(32).encode()).decode()
        """A Secret that is deleted is recreated with this same value, so that no pod has to be replaced."""
        self.checked = False
        self._api = api
        self._deployment = name
        self._secret_name = labels.workers_name(name)

    async def ensure(self, owner: Json) -> Fault | None:
        if self.checked:
            return None
        if not (secret := await self._api.get("Secret", self._secret_name)):
            metadata = {
                "name": self._secret_name,
                "labels": labels.common(self._deployment),
                "ownerReferences": [owner],
            }
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True}
            try:
                await self._api.create(secret | {"data": {labels.TOKEN_KEY: self.value}})
            except ApiError as error:
                return refused("Secret", self._secret_name, error)
        elif secret["metadata"].get("labels", {}).get(labels.DEPLOYMENT) != self._deployment:
            return name_taken("Secret", self._secret_name)
        elif left_behind(secret, owner["uid"]):
            raise ApiError(409, "The Secret of an earlier deployment of this name has yet to be collected.")
        else:
            self.value = secret.get("data", {}).get(labels.TOKEN_KEY, "")
        self.checked = True
        return None
