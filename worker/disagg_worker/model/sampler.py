"""From logits to tokens. A row's randomness depends on its key alone, never on the batch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg_worker.model.inputs import upload
from disagg_worker.model.steering import Steering

GREEDY_BELOW = 1e-5


class Options(Protocol):
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    choice: int
    logprobs: int | None


class Sampled(NamedTuple):
    tokens: list[int]
    """-1 where the logits were not finite."""
    logprobs: list[float]
    """Empty if no row asks for them."""
    top: list[list[tuple[int, float]]]


@torch.inference_mode()
def sample(
    logits: Tensor, options: Sequence[Options], positions: Sequence[int], steering: Steering | None = None
) -> Sampled:
    """Log-probabilities are the model's own, before any steering, temperature or filter."""
    scores = logits.float()
    counts = [option.logprobs for option in options if option.logprobs is not None]
    logprobs = scores.log_softmax(-1) if counts else None
    if steering:
        scores = steering.apply(scores)
    peak, tokens = scores.max(-1)
    if rows := [row for row, option in enumerate(options) if option.temperature >= GREEDY_BELOW]:
        drawn, index = [options[row] for row in rows], upload(rows, scores.device)
        knobs = np.array([(o.temperature, o.min_p, o.top_p, o.top_k) for o in drawn], np.float32)
        shifted = _filtered(scores[index].sub_(peak[index, None]), knobs)
        # The Gumbel-max draw changes only if two scores nearly tie, where a draw from the cumulative
        # distribution would change with the rounding that a different batch brings.
        keys = _keys(drawn, [positions[row] for row in rows])
        tokens[index] = shifted.sub_(_exponential(keys, scores).log_()).argmax(-1)
    chosen = torch.where(peak.isfinite(), tokens, -1)
    if logprobs is None:
        return Sampled(chosen.tolist(), [], [])
    return _with_logprobs(chosen, logprobs, max(counts))


@torch.inference_mode()
def score(logits: Tensor, tokens: list[int], alternatives: int) -> Sampled:
    """As if these tokens had been drawn."""
    return _with_logprobs(upload(tokens, logits.device), logits.float().log_softmax(-1), alternatives)


def _with_logprobs(tokens: Tensor, logprobs: Tensor, count: int) -> Sampled:
    logprobs.nan_to_num_(-9999).clamp_(min=-9999)  # JSON has only numbers
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    own = logprobs.gather(1, tokens.clamp(min=0)[:, None])
    # In one copy, so that a step waits for the device once.
    both = torch.stack(
        [torch.cat([tokens[:, None], ids], 1).double(), torch.cat([own, values], 1).double()]
    ).cpu()
    rows = [
        list(zip(*row, strict=True)) for row in zip(both[0].long().tolist(), both[1].tolist(), strict=True)
    ]
    return Sampled([row[0][0] for row in rows], [row[0][1] for row in rows], [row[1:] for row in rows])


def _filtered(scores: Tensor, knobs: NDArray[np.float32]) -> Tensor:
    """Applies the temperature, top_k, top_p and min_p, in turn, to scores whose best is 0. Ties are kept."""
    vocab = scores.shape[1]
    knobs[:, 3] = np.where(knobs[:, 3] > 0, knobs[:, 3].clip(max=vocab), vocab)
    temperature, min_p, top_p, top_k = upload(knobs, scores.device).unbind(1)
    scores, floor = scores.div_(temperature[:, None]), min_p.log()
    if len(rows := np.flatnonzero((knobs[:, 2] < 1) | (knobs[:, 3] < vocab))):
        index = upload(rows, scores.device)
        best, top_k = scores[index].topk(int(knobs[rows, 3].max())).values, top_k[index].long()
        weights = best.exp() * (torch.arange(best.shape[1], device=scores.device) < top_k[:, None])
        mass = weights.cumsum(-1)
        last = (mass < (top_p[index] * mass[:, -1])[:, None]).sum(-1).minimum(top_k - 1)
        floor[index] = floor[index].maximum(best.gather(1, last[:, None])[:, 0])
    return scores.masked_fill_(scores < floor[:, None], -torch.inf)


def _keys(options: Sequence[Options], positions: Sequence[int]) -> NDArray[np.int32]:
    """Two well-mixed words for each (seed, choice, position)."""
    state = np.zeros(len(options), np.uint64)
    for part in ([option.seed for option in options], [option.choice for option in options], positions):
        state += np.array(part, np.int64).view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state.view(np.int32).reshape(-1, 2)


def _exponential(keys: NDArray[np.int32], like: Tensor) -> Tensor:
    """[rows, vocabulary] exponential variates, each a hash of its row's key and its token."""
    bits = torch.arange(like.shape[1], dtype=torch.int32, device=like.device)
    for word in upload(keys, like.device).unbind(1):
        bits = bits + word[:, None]
        for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
            bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)
    # The smallest variates win the draw, and near 0 a float32 keeps all 31 bits.
    uniform = bits.bitwise_right_shift_(1).bitwise_and_(2**31 - 1).float().add_(0.5).mul_(2**-31)
    return uniform.clamp_(max=1 - 2**-24).neg_().log1p_().neg_()
