"""Everything but the weights that decides what a model computes. The rest is refused by name."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

from disagg_core.errors import Reason, WorkerError
from disagg_worker.kernels.interface import Routing
from disagg_worker.model.rope_scaling import ROPE_TYPES, RopeScaling, read_rope_scaling

MAX_HEAD_SIZE = 256
_RELEASED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ALWAYS_DIGESTED = (
    "vocab_size", "hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "head_size", "norm_eps",
    "rope_theta", "rope_scaling", "qkv_bias", "out_bias", "mlp_bias", "head_norm", "tied_embeddings",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    intermediate_size: int
    layers: tuple[int, ...]
    """The other layers have a plain MLP."""
    routing: Routing
    corrected: bool = False
    """Whether the router has a correction for each expert's score."""
    shared_size: int = 0
    """Every token also goes through an MLP of this intermediate size."""

    def __post_init__(self) -> None:
        if not self.layers:
            return
        routing = self.routing
        problem = f"config.json: {routing.chosen} of {self.count} experts cannot be chosen"
        eligible = self.count
        if routing.chosen_groups < routing.groups:
            problem += f" from {routing.chosen_groups} of {routing.groups} groups"
            group_size, rest = divmod(self.count, routing.groups)
            # A group is ranked by its best two, and all groups have one size.
            eligible = 0 if rest or group_size < 2 else group_size * routing.chosen_groups
        if not 0 < routing.chosen <= eligible:
            raise WorkerError(Reason.INVALID_MODEL, f"{problem}.")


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
    rope_scaling: RopeScaling | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False
    tied_embeddings: bool = False
    rotary_size: int | None = None
    """RoPE turns only this many of a head's numbers, where it does not turn all."""
    experts: Experts | None = None
    attention_scale: float | None = None
    """This multiplies the attention's scores, in place of one over the root of the head size."""
    embedding_scale: float = 1.0
    update_scale: float = 1.0
    """This multiplies what attention and the MLP add to the residual stream."""
    logits_scale: float = 1.0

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
    """A part's field counts only where it differs from its default, so that later ones can be added."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    fields = [field for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
    parts = (f"{field.name}={_spelled(getattr(value, field.name))}" for field in fields)
    return f"{type(value).__name__}({', '.join(parts)})"


def read_dense(config: Any, max_length: int, *, partial_rope: bool = False) -> Architecture:
    """Reads what all families' configs share. Only in some does transformers obey a partial RoPE."""
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if other := set(_layer_types(config)) - {"full_attention", "sliding_attention"}:
        raise unsupported(f"layer_types {sorted(other)}")
    if config.hidden_act not in ("silu", "swish"):
        raise unsupported(f"hidden_act {config.hidden_act}")
    if not getattr(config, "is_causal", True):
        raise unsupported("is_causal: false")
    _refuse_other_ropes(config)
    rotary_size = _read_rotary_size(config, head_size, partial_rope)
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
        rope_scaling=read_rope_scaling(config, max_length),
        rotary_size=rotary_size,
        tied_embeddings=config.tie_word_embeddings,
    )


def experts_in_every_layer(config: Any) -> Experts:
    """Reads Mixtral's keys, which other families use too."""
    return Experts(
        count=config.num_local_experts,
        intermediate_size=config.intermediate_size,
        layers=tuple(range(config.num_hidden_layers)),
        routing=Routing(chosen=config.num_experts_per_tok),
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


def _refuse_other_ropes(config: Any) -> None:
    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        raise unsupported(f"rope_scaling of type {rope['rope_type']}", f"These are: {', '.join(ROPE_TYPES)}.")
    for feature in ("rope_interleaved", "dual_chunk_attention_config"):
        if getattr(config, feature, None):
            raise unsupported(feature)


def _read_rotary_size(config: Any, head_size: int, partial_rope: bool) -> int | None:
    """Returns None if RoPE turns all of a head's numbers."""
    rope = config.rope_parameters
    size = int(head_size * rope.get("partial_rotary_factor", 1))
    if size != head_size and not (partial_rope and 0 < size < head_size and size % 2 == 0):
        raise unsupported(f"partial_rotary_factor {rope['partial_rotary_factor']}")
    factor_lists = ("short_factor", "long_factor") if rope["rope_type"] == "longrope" else ()
    for name in factor_lists:
        if len(rope[name]) != size // 2:
            problem = (
                f"config.json: {name} has {len(rope[name])} numbers, and a head rotates {size // 2} pairs."
            )
            raise WorkerError(Reason.INVALID_MODEL, problem)
    return None if size == head_size else size
