"""Reading a model's config. What the executor does not implement is refused by name."""

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from transformers import AutoConfig

from disagg_core.errors import Reason, WorkerError
from disagg_core.worker_status import SamplingDefaults
from disagg_worker.model.files import read_json

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
MAX_HEAD_SIZE = 256
_ALWAYS_DIGESTED = (
    "vocab_size", "hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "head_size", "norm_eps",
    "rope_theta", "rope_scaling", "qkv_bias", "out_bias", "mlp_bias", "head_norm", "tied_embeddings",
)  # fmt: skip


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything but the weights that decides what the model computes."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Llama3Scaling | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    tied_embeddings: bool = False

    def digest(self) -> str:
        """This enters the fingerprint, so a field that 0.1.0 lacked counts only where it is set."""
        parts = [
            f"{field.name}={_spelled(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if field.name in _ALWAYS_DIGESTED or getattr(self, field.name) != field.default
        ]
        return hashlib.sha256(f"Architecture({', '.join(parts)})".encode()).hexdigest()[:16]


def _spelled(value: object) -> str:
    if isinstance(value, Llama3Scaling):
        return (
            f"Llama3Scaling(factor={value.factor}, low_freq_factor={value.low_freq_factor}, "
            f"high_freq_factor={value.high_freq_factor}, "
            f"original_max_position_embeddings={value.original_max_position_embeddings})"
        )
    return repr(value)


@dataclass(frozen=True)
class ModelConfig:
    architecture: Architecture
    max_length: int
    eos_tokens: list[int]
    stored_dtype: str
    defaults: SamplingDefaults


def read_config(folder: Path, max_length: int | None = None) -> ModelConfig:
    raw = read_json(folder / "config.json")
    family = raw.get("model_type")
    named = raw.get("architectures") or [ARCHITECTURES.get(str(family), f"model_type {family}")]
    if named != [ARCHITECTURES.get(str(family))]:
        raise _unsupported(
            f"the architecture {named[0]} ({family})", f"Use {', '.join(ARCHITECTURES.values())}."
        )
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed")
        raise _unsupported(f"quantization_config ({method})", "Use the unquantised model.")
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
    _check_window(config, max_length)
    generation = read_json(folder / "generation_config.json")
    eos = generation.get("eos_token_id", config.eos_token_id)
    eos_tokens = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    dtype = str(config.dtype).removeprefix("torch.")
    return ModelConfig(_architecture(config), max_length, eos_tokens, dtype, _defaults(generation))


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


def _check_window(config: Any, max_length: int) -> None:
    window = None if config.model_type == "llama" else config.sliding_window
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if other := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise _unsupported(f"layer_types {sorted(other)}")
    # No sequence outgrows a window of its own length, so that much is exact.
    if window and window < max_length and "sliding_attention" in layer_types:
        raise _unsupported(f"sliding_window ({window})", f"Set spec.model.maxLength to {window} or less.")


def _architecture(config: Any) -> Architecture:
    family, rope = config.model_type, config.rope_parameters
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if config.hidden_act not in ("silu", "swish"):
        raise _unsupported(f"hidden_act {config.hidden_act}")
    if rope["rope_type"] not in ("default", "llama3"):
        raise _unsupported(f"rope_scaling of type {rope['rope_type']}", "Only llama3 scaling is.")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _unsupported("partial_rotary_factor")
    for feature in ("rope_interleaved", "dual_chunk_attention_config"):
        if getattr(config, feature, None):
            raise _unsupported(feature)
    if head_size % 2 or head_size > MAX_HEAD_SIZE:
        raise _unsupported(f"head_dim {head_size}", f"It must be even, and at most {MAX_HEAD_SIZE}.")
    if heads % kv_heads:
        raise _unsupported(f"num_key_value_heads {kv_heads} with {heads} attention heads")
    scaling = None
    if rope["rope_type"] == "llama3":
        scaling = Llama3Scaling(*(rope[field.name] for field in dataclasses.fields(Llama3Scaling)))
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=config.rms_norm_eps,
        rope_theta=float(rope["rope_theta"]),
        rope_scaling=scaling,
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        head_norm=family == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
    )


def _unsupported(feature: str, advice: str = "") -> WorkerError:
    return WorkerError(Reason.INVALID_MODEL, f"config.json: {feature} is not implemented. {advice}".strip())
