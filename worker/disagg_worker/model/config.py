"""Reading a checkpoint's config.json and generation_config.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from transformers import AutoConfig

from disagg_core.errors import Reason, WorkerError
from disagg_core.worker_status import SamplingDefaults
from disagg_worker.model.architecture import Architecture, unsupported
from disagg_worker.model.files import read_json
from disagg_worker.model.models import FAMILIES
from disagg_worker.model.models.family import Family


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    max_length: int
    eos_tokens: list[int]
    stored_dtype: str
    defaults: SamplingDefaults


def read_config(folder: Path, max_length: int | None = None) -> ModelConfig:
    raw = read_json(folder / "config.json")
    family = _family(raw)
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed")
        raise unsupported(f"quantization_config ({method})", "Use the unquantised model.")
    try:
        config = AutoConfig.for_model(**raw)  # for each family's defaults and older spellings
    except Exception as error:
        raise WorkerError(Reason.INVALID_MODEL, f"config.json is not valid: {error}") from error
    longest = config.max_position_embeddings
    if max_length and max_length > longest:
        problem = (
            f"spec.model.maxLength is {max_length}, and the model's max_position_embeddings is {longest}."
        )
        raise WorkerError(Reason.INVALID_MODEL, problem)
    max_length = max_length or longest
    architecture = family.read(config, max_length)
    generation = read_json(folder / "generation_config.json")
    eos = generation.get("eos_token_id", config.eos_token_id)
    eos_tokens = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    dtype = str(config.dtype).removeprefix("torch.")
    return ModelConfig(architecture, max_length, eos_tokens, dtype, _defaults(generation))


def _family(raw: dict[str, Any]) -> Family:
    model_type = raw.get("model_type")
    family = FAMILIES.get(str(model_type))
    named = raw.get("architectures") or [family.class_name if family else f"model_type {model_type}"]
    if family is None or named != [family.class_name]:
        served = ", ".join(each.class_name for each in FAMILIES.values())
        raise unsupported(f"the architecture {named[0]} ({model_type})", f"Use {served}.")
    return family


def _defaults(generation: dict[str, Any]) -> SamplingDefaults:
    given = {name: value for name, value in generation.items() if value is not None}
    if given.get("top_k") == -1:
        del given["top_k"]
    if given.get("do_sample") is False:
        given["temperature"] = 0
    try:
        return SamplingDefaults.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"generation_config.json: {first['loc'][0]}: {first['msg']}."
        raise WorkerError(Reason.INVALID_MODEL, problem) from error
