"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from disagg_worker.kernels.interface import Backend, Batch, HeadNorm, Linear, new_cache
from disagg_worker.model.config import Architecture
from disagg_worker.model.shard import Shard
from disagg_worker.model.weights import Weights


class Layer:
    """A rank has some of the heads and of the MLP's width, so `out` and `down` give partial sums."""

    def __init__(
        self, shape: Architecture, weights: Weights, backend: Backend, shard: Shard, prefix: str
    ) -> None:
        hidden, inner, size = shape.hidden_size, shape.intermediate_size, shape.head_size

        def widening(bias: bool, outputs: dict[str, tuple[int, slice]]) -> Linear:
            def fused(kind: str, *inputs: int) -> Tensor:
                return torch.cat(
                    [
                        weights.take(f"{prefix}.{name}.{kind}", n, *inputs, part=(own,))
                        for name, (n, own) in outputs.items()
                    ]
                )

            return backend.linear(fused("weight", hidden), fused("bias") if bias else None)

        def narrowing(bias: bool, name: str, inputs: int, own: slice) -> Linear:
            matrix = weights.take(f"{prefix}.{name}.weight", hidden, inputs, part=(slice(None), own))
            offset = weights.take(f"{prefix}.{name}.bias", hidden) if bias else None
            return backend.linear(matrix, offset if shard.rank == 0 else None)

        q = shape.heads * size, _span(shard.part(shape.heads), size)
        kv = shape.kv_heads * size, _span(shard.kv_heads(shape.kv_heads), size)
        mlp = inner, _span(shard.part(inner))
        self.attention_norm = weights.take(f"{prefix}.input_layernorm.weight", hidden)
        self.qkv = widening(
            shape.qkv_bias, {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        )
        self.head_norm = None
        if shape.head_norm:
            query, key = (weights.take(f"{prefix}.self_attn.{name}_norm.weight", size) for name in "qk")
            self.head_norm = HeadNorm(query, key, shape.norm_eps)
        self.out = narrowing(shape.out_bias, "self_attn.o_proj", *q)
        self.mlp_norm = weights.take(f"{prefix}.post_attention_layernorm.weight", hidden)
        self.gate_up = widening(shape.mlp_bias, {"mlp.gate_proj": mlp, "mlp.up_proj": mlp})
        self.down = narrowing(shape.mlp_bias, "mlp.down_proj", *mlp)


class Transformer:
    def __init__(
        self,
        shape: Architecture,
        weights: Weights,
        backend: Backend,
        max_length: int,
        on_layer: Callable[[int], None] = lambda done: None,
        shard: Shard | None = None,
    ) -> None:
        self.shape, self.backend, self.max_length = shape, backend, max_length
        self.shard = shard = shard or Shard()
        self.kv_heads, self._words = shard.kv_heads(shape.kv_heads), shard.part(shape.vocab_size)

        def by_word(name: str) -> Tensor:
            return weights.take(name, shape.vocab_size, shape.hidden_size, part=(_span(self._words),))

        self.embedding = by_word("model.embed_tokens.weight")
        self.layers = []
        for index in range(shape.layers):
            self.layers.append(Layer(shape, weights, backend, shard, f"model.layers.{index}"))
            on_layer(index + 1)
        self.norm = weights.take("model.norm.weight", shape.hidden_size)
        tied = shape.tied_embeddings and "lm_head.weight" not in weights
        self._head = backend.linear(self.embedding if tied else by_word("lm_head.weight"), None)
        self.rope = rope_table(shape, max_length).to(self.device)
        weights.check_all_taken()

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def new_cache(self, blocks: int, block_size: int) -> Tensor:
        shape = self.shape
        return new_cache(
            blocks, len(self.kv_heads), shape.layers, block_size, shape.head_size, self.embedding
        )

    def forward(self, batch: Batch, cache: Tensor) -> Tensor:
        """The final hidden state of every token. `head` turns those that are wanted into logits.

        Its last collective follows its last write, so once any rank has finished, all ranks' KV is in place.
        """
        backend, eps, shard = self.backend, self.shape.norm_eps, self.shard
        attend = backend.attention(batch, cache, self.rope, self.shape.heads // shard.ranks)
        x = self._embed(batch.tokens)
        residual, by_head = torch.zeros_like(x), (len(x), -1, self.shape.head_size)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(backend.add_rms_norm(x, residual, layer.attention_norm, eps))
            x = shard.sum(layer.out(attend(index, qkv.view(by_head), layer.head_norm)))
            gate_up = layer.gate_up(backend.add_rms_norm(x, residual, layer.mlp_norm, eps))
            x = shard.sum(layer.down(backend.silu_mul(gate_up)))
        return backend.add_rms_norm(x, residual, self.norm, eps)

    def head(self, hidden: Tensor) -> Tensor:
        return self.shard.join(self._head(hidden), self.shape.vocab_size)

    def _embed(self, tokens: Tensor) -> Tensor:
        if self.shard.ranks == 1:
            return self.embedding.index_select(0, tokens)
        places = tokens - self._words.start
        nearest = places.clamp(0, len(self._words) - 1)
        return self.shard.sum(self.embedding.index_select(0, nearest).mul_((places == nearest)[:, None]))


def _span(items: range, size: int = 1) -> slice:
    return slice(items.start * size, items.stop * size)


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
