"""What the built-in connectors' options share."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field
from pydantic.alias_generators import to_camel

# Kubernetes writes 10Gi where pydantic wants 10GiB.
Bytes = Annotated[
    ByteSize, BeforeValidator(lambda size: f"{size}B" if str(size).endswith("i") else size), Field(gt=0)
]


class Options(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")
