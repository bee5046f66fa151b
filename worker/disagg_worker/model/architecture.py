"""Everything but the weights that decides what a model computes. The rest is refused by name."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

from disagg_core.errors import Reason, WorkerError

MAX_HEAD_SIZE = 256
_RELEASED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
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
    family: str = "llama"
    """The config's `model_type`, which picks the decoder layer."""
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
        # The released families share one layer, and 0.1.0 told them apart by their other fields alone.
        alike = dataclasses.replace(self, family="llama") if self.family in _RELEASED_FAMILIES else self
        parts = [
            f"{field.name}={_spelled(getattr(alike, field.name))}"
            for field in dataclasses.fields(alike)
            if field.name in _ALWAYS_DIGESTED or getattr(alike, field.name) != field.default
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


def read_dense(config: Any) -> Architecture:
    """Reads what the configs of all dense families share."""
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if other := set(_layer_types(config)) - {"full_attention", "sliding_attention"}:
        raise unsupported(f"layer_types {sorted(other)}")
    if config.hidden_act not in ("silu", "swish"):
        raise unsupported(f"hidden_act {config.hidden_act}")
    if not getattr(config, "is_causal", True):
        raise unsupported("is_causal: false")
    scaling = _read_rope_scaling(config)
    if head_size % 2 or head_size > MAX_HEAD_SIZE:
        raise unsupported(f"head_dim {head_size}", f"It must be even, and at most {MAX_HEAD_SIZE}.")
    if heads % kv_heads:
        raise unsupported(f"num_key_value_heads {kv_heads} with {heads} attention heads")
    return Architecture(
        family=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=config.rms_norm_eps,
        rope_theta=float(config.rope_parameters["rope_theta"]),
        rope_scaling=scaling,
        tied_embeddings=config.tie_word_embeddings,
    )


def refuse_window(config: Any, max_length: int) -> None:
    """A window that no sequence can outgrow changes nothing, and is accepted."""
    window = config.sliding_window
    if window and window < max_length and "sliding_attention" in _layer_types(config):
        raise unsupported(f"sliding_window ({window})", f"Set spec.model.maxLength to {window} or less.")


def unsupported(feature: str, advice: str = "") -> WorkerError:
    return WorkerError(Reason.INVALID_MODEL, f"config.json: {feature} is not implemented. {advice}".strip())


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"]


def _read_rope_scaling(config: Any) -> Llama3Scaling | None:
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3"):
        raise unsupported(f"rope_scaling of type {rope['rope_type']}", "Only llama3 scaling is.")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise unsupported("partial_rotary_factor")
    for feature in ("rope_interleaved", "dual_chunk_attention_config"):
        if getattr(config, feature, None):
            raise unsupported(feature)
    if rope["rope_type"] == "default":
        return None
    return Llama3Scaling(*(rope[field.name] for field in dataclasses.fields(Llama3Scaling)))
