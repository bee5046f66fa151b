"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from disagg_worker.kernels.interface import Backend, Batch, HeadNorm, Linear, new_cache
from disagg_worker.model.config import Architecture
from disagg_worker.model.weights import Weights


class Layer:
    def __init__(self, shape: Architecture, weights: Weights, backend: Backend, prefix: str) -> None:
        def fused(inputs: int, bias: bool, outputs: dict[str, int]) -> Linear:
            matrices = [weights.take(f"{prefix}.{name}.weight", n, inputs) for name, n in outputs.items()]
            biases = [weights.take(f"{prefix}.{name}.bias", n) for name, n in outputs.items() if bias]
            return backend.linear(torch.cat(matrices), torch.cat(biases) if bias else None)

        hidden, inner, size = shape.hidden_size, shape.intermediate_size, shape.head_size
        q, kv = shape.heads * size, shape.kv_heads * size
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        self.attention_norm = weights.take(f"{prefix}.input_layernorm.weight", hidden)
        self.qkv = fused(hidden, shape.qkv_bias, qkv)
        self.head_norm = None
        if shape.head_norm:
            query, key = (weights.take(f"{prefix}.self_attn.{name}_norm.weight", size) for name in "qk")
            self.head_norm = HeadNorm(query, key, shape.norm_eps)
        self.out = fused(q, shape.out_bias, {"self_attn.o_proj": hidden})
        self.mlp_norm = weights.take(f"{prefix}.post_attention_layernorm.weight", hidden)
        self.gate_up = fused(hidden, shape.mlp_bias, {"mlp.gate_proj": inner, "mlp.up_proj": inner})
        self.down = fused(inner, shape.mlp_bias, {"mlp.down_proj": hidden})


class Transformer:
    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        backend: Backend,
        max_length: int,
        on_layer: Callable[[int], None] = lambda done: None,
    ) -> None:
        self.shape, self.backend, self.max_length = shape, backend, max_length
        self.embedding = weights.take("model.embed_tokens.weight", shape.vocab_size, shape.hidden_size)
        self.layers = []
        for index in range(shape.layers):
            self.layers.append(Layer(shape, weights, backend, f"model.layers.{index}"))
            on_layer(index + 1)
        self.norm = weights.take("model.norm.weight", shape.hidden_size)
        head = self.embedding
        if not shape.tied_embeddings or "lm_head.weight" in weights:
            head = weights.take("lm_head.weight", shape.vocab_size, shape.hidden_size)
        self.head = backend.linear(head, None)
        self.rope = rope_table(shape, max_length).to(self.device)
        weights.check_all_taken()

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def new_cache(self, blocks: int, block_size: int) -> Tensor:
        shape = self.shape
        return new_cache(blocks, shape.kv_heads, shape.layers, block_size, shape.head_size, self.embedding)

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        """The final hidden state of every token. `head` turns those that are wanted into logits."""
        backend, eps = self.backend, self.shape.norm_eps
        attend = backend.attention(batch, cache, self.rope, self.shape.heads)
        x = self.embedding.index_select(0, batch.tokens)
        residual = torch.zeros_like(x)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(backend.add_rms_norm(x, residual, layer.attention_norm, eps))
            x = layer.out(attend(index, qkv.view(len(x), -1, self.shape.head_size), layer.head_norm))
            gate_up = layer.gate_up(backend.add_rms_norm(x, residual, layer.mlp_norm, eps))
            x = layer.down(backend.silu_mul(gate_up))
        return backend.add_rms_norm(x, residual, self.norm, eps)


def rope_table(shape: Architecture, length: int) -> Tensor:
    """[positions, cos or sin, head size / 2], with float32 angles as in training."""
    frequencies = 1.0 / shape.rope_theta ** (torch.arange(0, shape.head_size, 2) / shape.head_size)
    if scaling := shape.rope_scaling:
        # Waves that turn often within the original context stay, and those that barely turn are stretched.
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    angles = torch.outer(torch.arange(length).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)
