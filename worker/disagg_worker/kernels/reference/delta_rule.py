"""The gated delta rule, a token at a time.

A value head remembers a matrix that maps keys to values. Each token shrinks it, moves what it recalls for
the token's key towards the token's value, and then reads it with the token's query.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg_worker.kernels.interface import Batch, DeltaRule, DeltaShape
from disagg_worker.kernels.reference.attention import rows_of

UNIT_EPS = 1e-6


def scan(x: Tensor, gates: Tensor, rule: DeltaRule, states: Tensor, batch: Batch) -> Tensor:
    shape = rule.shape
    strengths, steps = gates.float().chunk(2, dim=1)
    strengths = strengths.sigmoid()[:, :, None, None]
    decays = (-rule.rates * F.softplus(steps + rule.biases)).exp()[:, :, None, None]
    out = x.new_empty(len(x), len(rule.rates), shape.value_size)
    for row in rows_of(batch):
        source, target = row.table.tolist()
        state = states[source] if row.start else torch.zeros_like(states[target])
        memory = state[:, : shape.memory_size].reshape(-1, shape.key_size, shape.value_size)
        history = state[:, shape.memory_size :].unflatten(1, (-1, shape.channels))
        inputs = torch.cat([history, x[row.tokens].unflatten(1, (-1, shape.channels)).transpose(0, 1)], dim=1)
        filters = rule.filters.T.unflatten(0, (-1, 1, shape.channels))
        mixed = F.silu((inputs.unfold(1, shape.taps, 1) * filters).sum(-1))
        for token, channels in enumerate(mixed.unbind(1), row.tokens.start):
            query, key, value = _by_value_head(channels, shape)
            memory = memory * decays[token]
            memory = memory + key.mT @ (strengths[token] * (value - key @ memory))
            out[token] = (query @ memory)[:, 0]
        history = inputs[:, row.end - row.start :]
        states[target] = torch.cat([memory.view(shape.key_heads, -1), history.flatten(1)], dim=1)
    return out


def _by_value_head(channels: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    """Returns one token's query, key and value, each as [value heads, 1, size]."""

    def unit(vectors: Tensor) -> Tensor:
        scaled = vectors * (vectors.square().sum(1, keepdim=True) + UNIT_EPS).rsqrt()
        return scaled.repeat_interleave(shape.group, dim=0)[:, None]

    query, key, value = channels.tensor_split([shape.key_size, 2 * shape.key_size], dim=1)
    return unit(query) * shape.key_size**-0.5, unit(key), value.reshape(-1, 1, shape.value_size)
