"""Reading a checkpoint's config.json and generation_config.json."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from disagg_core.errors import Reason, WorkerError
from disagg_worker.model.architecture import Architecture, unsupported
from disagg_worker.model.files import read_json
from disagg_worker.model.generation import GenerationSettings, read_generation_settings
from disagg_worker.model.models import FAMILIES
from disagg_worker.model.models.family import Family


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    max_length: int
    stored_dtype: str
    generation: GenerationSettings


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
    generation = read_generation_settings(folder, raw, config.eos_token_id)
    dtype = str(config.dtype).removeprefix("torch.")
    return ModelConfig(architecture, max_length, dtype, generation)


def _family(raw: dict[str, Any]) -> Family:
    """transformers goes by `model_type` alone. `architectures` tells only of other heads or code."""
    model_type = raw.get("model_type")
    family = FAMILIES.get(str(model_type))
    named = raw.get("architectures") or [family.class_name if family else f"model_type {model_type}"]
    stems = "|".join(each.class_name.removesuffix("ForCausalLM") for each in FAMILIES.values())
    if family is None or not re.fullmatch(f"({stems})(ForCausalLM|Model)", str(named[0]), re.IGNORECASE):
        served = ", ".join(each.class_name for each in FAMILIES.values())
        raise unsupported(f"the architecture {named[0]} ({model_type})", f"Use {served}.")
    return family
