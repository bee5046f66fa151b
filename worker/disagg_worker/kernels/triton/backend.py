"""The GPU back end: our kernels, and the reference's unquantised products and embedding."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.kernels.interface import (
    Activation,
    AttentionShape,
    AttentionSpec,
    Batch,
    DeltaRule,
    DeltaShape,
    HeadNorm,
    KVScales,
    LatentNorm,
    RouterTerms,
    Routes,
    Routing,
    Weight,
    WideNorm,
)
from disagg_worker.kernels.quantized import Matrix, Quantized
from disagg_worker.kernels.reference.backend import ReferenceBackend
from disagg_worker.kernels.triton import attention, delta_rule, draws, experts, pointwise, products, sampling
from disagg_worker.kernels.triton.launch import Launch
from disagg_worker.kernels.triton.partition import Partitioner, RowList
from disagg_worker.kernels.triton.rope import rope_and_write, write_latent
from disagg_worker.kernels.triton.tiles import AttentionTiling, SamplerTiles, as_launched, attention_tiling
from disagg_worker.kernels.upload import upload
from disagg_worker.plan import LogitsProcessors


class TritonBackend(ReferenceBackend):
    name = "triton"

    def __init__(
        self,
        processors: int,
        run: Callable[[Launch], None] = Launch.run,
        tiling: Callable[[AttentionShape], AttentionTiling] = attention_tiling,
        sampler_tiles: SamplerTiles | None = None,
    ) -> None:
        self._processors = processors
        self._run = run
        self._tiling = tiling
        self._sampler_tiles = sampler_tiles or SamplerTiles()
        self._partitioners: dict[AttentionShape, Partitioner] = {}

    def pack_matrix(self, matrix: Matrix, bias: Tensor | None = None) -> Weight:
        if not isinstance(matrix, Quantized):
            return super().pack_matrix(matrix, bias)
        scaling = matrix.scaling.by_output(Tensor.contiguous)
        if scaling.order is not None:
            scaling = dataclasses.replace(scaling, order=scaling.order.to(matrix.codes.device))
        outputs = matrix.codes.shape[-2]
        return Weight(data=matrix.packed(), bias=bias, outputs=outputs, inputs=matrix.inputs, scaling=scaling)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if not weight.scaling:
            return super().linear(x, weight)
        if weight.scaling.order is not None:
            x = x.index_select(1, weight.scaling.order)
        out = x.new_empty(len(x), weight.outputs)
        self._run(products.product(x, weight, out))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        self._run(pointwise.rms_norm(x, update, weight, out, eps))
        return out

    def square_sums(self, qkv: Tensor, norm: WideNorm) -> Tensor:
        sums = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
        self._run(pointwise.wide_norm(qkv, sums, norm, measures=True))
        return sums

    def wide_norm(self, qkv: Tensor, square_sums: Tensor, norm: WideNorm) -> None:
        self._run(pointwise.wide_norm(qkv, square_sums, norm, measures=False))

    def gate(self, x: Tensor, gates: Tensor, silu: bool) -> None:
        self._run(pointwise.gate(x, gates, silu))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._run(pointwise.soft_cap(x, cap))

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        self._run(pointwise.activate(gate_up, out, activation))
        return out

    def route(self, logits: Tensor, routing: Routing, terms: RouterTerms, held: range) -> Routes:
        weights = logits.new_empty(len(logits), routing.chosen, dtype=torch.float32)
        choices = torch.empty_like(weights, dtype=torch.int32)
        routes = Routes(
            weights=weights,
            places=torch.empty_like(choices),
            tokens=choices.new_empty(choices.numel()),
            starts=choices.new_empty(len(held) + 1),
            experts=logits.shape[1],
        )
        self._run(experts.choose(logits, terms, weights, choices, routing))
        self._run(experts.sort(choices, routes, held))
        return routes

    def grouped_linear(self, x: Tensor, weight: Weight, routes: Routes, by_token: bool) -> Tensor:
        out = x.new_empty(len(routes.tokens), weight.outputs)
        self._run(products.grouped_product(x, weight, out, routes, by_token))
        return out

    def combine(self, outputs: Tensor, routes: Routes, shared: Tensor | None) -> Tensor:
        out = outputs.new_empty(len(routes.weights), outputs.shape[1])
        self._run(experts.combine(outputs, routes, shared, out))
        return out

    def rope_and_write(
        self, qkv: Tensor, cache: Tensor, batch: Batch, rope: Tensor, norm: HeadNorm | None, scales: KVScales
    ) -> Tensor:
        tokens, all_heads, head_size = qkv.shape
        query = qkv.new_empty(tokens, all_heads - 2 * cache.shape[1], head_size)
        self._run(rope_and_write(qkv, query, cache, rope, batch, norm, scales))
        return query

    def write_latent(
        self,
        query: Tensor,
        key: Tensor,
        cache: Tensor,
        batch: Batch,
        rope: Tensor,
        norm: LatentNorm,
        scales: KVScales,
    ) -> None:
        self._run(write_latent(query, key, cache, rope, batch, norm, scales))

    def partitioner(self, shape: AttentionShape | DeltaShape) -> Partitioner | RowList:
        return RowList() if isinstance(shape, DeltaShape) else self._attention_partitioner(shape)

    def delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Tensor:
        mixed = torch.empty_like(x)
        out = x.new_empty(len(x), len(rule.rates), rule.shape.value_size)
        self._run(delta_rule.convolve(x, mixed, rule, states, batch))
        self._run(delta_rule.scan(mixed, gates, out, rule, states, batch))
        return out

    def attention(self, query: Tensor, cache: Tensor, batch: Batch, spec: AttentionSpec) -> Tensor:
        tokens, heads, head_size = query.shape
        shape = AttentionShape(heads, cache.shape[1], head_size, query.dtype, spec.window, spec.latent)
        passes = self._attention_partitioner(shape).passes(batch.decode_only)
        out = query.new_empty(tokens, heads, spec.latent or head_size)
        most_partials = sum(each.most_partials for each in passes)
        outputs = out.new_empty(most_partials, *out.shape[1:], dtype=torch.float32)
        partials = attention.Partials(outputs, outputs.new_empty(outputs.shape[:-1]))
        for each in passes:
            self._run(attention.attend(query, out, partials, cache, batch, each, spec))
        self._run(attention.merge(partials, out, batch, self._processors))
        return out

    def sample(
        self,
        logits: Tensor,
        settings: NDArray[np.float32],
        keys: NDArray[np.int32],
        processors: LogitsProcessors,
    ) -> Tensor:
        words, processed = draws.pack(settings, keys, processors)
        scores = logits.new_empty(max(1, processed), logits.shape[1], dtype=torch.float32)
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        self._run(sampling.sample(logits, scores, upload(words, logits.device), tokens, self._sampler_tiles))
        return tokens

    def logprobs(self, logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor]:
        ids = torch.cat([tokens.clamp(min=0)[:, None], logits.topk(alternatives).indices], 1)
        values = torch.empty_like(ids, dtype=torch.float32)
        self._run(sampling.logprobs(logits, ids, values, self._sampler_tiles))
        return ids, values

    def _attention_partitioner(self, shape: AttentionShape) -> Partitioner:
        if shape not in self._partitioners:
            launched = as_launched(shape)
            self._partitioners[shape] = Partitioner(launched, self._tiling(launched), self._processors)
        return self._partitioners[shape]
