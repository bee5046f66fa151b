"""The built-in connectors parse their options with these types."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

# Kubernetes writes 10Gi where pydantic wants 10GiB.
Bytes = Annotated[
    ByteSize, BeforeValidator(lambda size: f"{size}B" if str(size).endswith("i") else size), Field(gt=0)
]


class Options(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        known = [str(field.alias) for field in cls.model_fields.values()]
        if unknown := sorted(given.keys() - known):
            raise ValueError(f"{unknown[0]} is unknown. It takes {' and '.join(known)}")
        return given
