"""From logits to tokens in one launch, with a program for each sample and no sort.

top_k and top_p each keep the scores from some threshold up. A threshold is found a few bits at a time: one
pass over the row adds up the counts, or the probabilities, above each candidate for its next bits. So the
number of passes depends on the logits' dtype alone, and a 16-bit row takes about half as many.

The draw is the reference's: the best score after noise that is a hash of the sample's key and the token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from disagg_worker.kernels.reference.sampling import GREEDY_BELOW, LOWEST_LOGPROB
from disagg_worker.kernels.triton.draws import Header
from disagg_worker.kernels.triton.launch import Launch
from disagg_worker.kernels.triton.tiles import SamplerTiles

_HEADER = tl.constexpr(len(Header))
_TEMPERATURE = tl.constexpr(Header.TEMPERATURE.value)
_MIN_P = tl.constexpr(Header.MIN_P.value)
_TOP_P = tl.constexpr(Header.TOP_P.value)
_TOP_K = tl.constexpr(Header.TOP_K.value)
_FIRST_KEY = tl.constexpr(Header.FIRST_KEY.value)
_SCORES = tl.constexpr(Header.SCORES.value)
_MASK = tl.constexpr(Header.MASK.value)
_BIASES = tl.constexpr(Header.BIASES.value)
_BIAS_COUNT = tl.constexpr(Header.BIAS_COUNT.value)
_PENALTIES = tl.constexpr(Header.PENALTIES.value)
_PENALTY_COUNT = tl.constexpr(Header.PENALTY_COUNT.value)
_REPETITION = tl.constexpr(Header.REPETITION.value)
_PRESENCE = tl.constexpr(Header.PRESENCE.value)
_FREQUENCY = tl.constexpr(Header.FREQUENCY.value)
_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)
_LOWEST_LOGPROB = tl.constexpr(float(LOWEST_LOGPROB))
_INFINITY = tl.constexpr(float("inf"))
_SCATTERED = tl.constexpr(512)  # biases or penalties at a time
_STAGES = tl.constexpr(3)  # a row has one multiprocessor, which would otherwise wait for each tile

# The leading bits of a float32 that tell the numbers of a dtype apart.
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float32: 32}


@triton.jit
def _float_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _tile(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    tokens = first + tl.arange(0, TILE)
    return tl.load(row + tokens, tokens < VOCAB, -_INFINITY).to(tl.float32)


@triton.jit
def _process(
    logits: tl.tensor,
    scores: tl.tensor,
    words: tl.tensor,
    header: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes a row's scores: its logits after its mask, biases and penalties."""
    mask = tl.load(header + _MASK)
    for first in range(0, VOCAB, TILE):
        tokens = first + tl.arange(0, TILE)
        allowed = tl.load(words + mask + tokens // 32, (tokens < VOCAB) & (mask >= 0), -1) >> tokens % 32 & 1
        masked = _tile(logits, first, VOCAB, TILE) + tl.where(allowed == 1, 0.0, -_INFINITY)
        tl.store(scores + tokens, masked, tokens < VOCAB)
    tl.debug_barrier()  # other threads read what these wrote

    biases = words + tl.load(header + _BIASES)
    count = tl.load(header + _BIAS_COUNT)
    for first in range(0, count, _SCATTERED):
        entries = first + tl.arange(0, _SCATTERED)
        places = scores + tl.load(biases + entries, entries < count, 0)
        amounts = tl.load(biases + count + entries, entries < count, 0).to(tl.float32, bitcast=True)
        tl.store(places, tl.load(places, entries < count, 0) + amounts, entries < count)
    tl.debug_barrier()

    penalties = words + tl.load(header + _PENALTIES)
    count = tl.load(header + _PENALTY_COUNT)
    repetition = _float_at(header + _REPETITION)
    presence = _float_at(header + _PRESENCE)
    frequency = _float_at(header + _FREQUENCY)
    for first in range(0, count, _SCATTERED):
        entries = first + tl.arange(0, _SCATTERED)
        places = scores + tl.load(penalties + entries, entries < count, 0)
        uses = tl.load(penalties + count + entries, entries < count, 0).to(tl.float32)
        old = tl.load(places, entries < count, 0)
        repeated = tl.where(old < 0, old * repetition, tl.div_rn(old, repetition))
        tl.store(places, repeated - frequency * uses - tl.where(uses > 0, presence, 0.0), entries < count)
    tl.debug_barrier()


@triton.jit
def _first_best(best: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From each lane's best value and its token, returns the best of all and the lowest token that has it."""
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, tokens, VOCAB))


@triton.jit
def _peak(row: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the best score and its token. A NaN counts as infinite."""
    best = tl.full((TILE,), -_INFINITY, tl.float32)
    tokens = tl.zeros((TILE,), tl.int32)
    for first in tl.range(0, VOCAB, TILE, num_stages=_STAGES):
        scores = _tile(row, first, VOCAB, TILE)
        scores = tl.where(scores == scores, scores, _INFINITY)
        tokens = tl.where(scores > best, first + tl.arange(0, TILE), tokens)
        best = tl.maximum(best, scores)
    return _first_best(best, tokens, VOCAB)  # type: ignore[no-any-return]


@triton.jit
def _float_of(rank: tl.tensor) -> tl.tensor:
    """Returns the float32 that has this place, from 0 to 2**32, in the order of all of them."""
    bits = tl.where(rank >= 2**31, rank - 2**31, 2**31 - 1 - rank - 2**31).to(tl.int32)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _threshold(
    row: tl.tensor,
    goal: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    SIGNIFICANT: tl.constexpr,
    WEIGHED: tl.constexpr,
) -> tl.tensor:
    """Returns the highest bound that keeps `goal` scores or, if WEIGHED, that much probability."""
    digits = tl.arange(0, 2**BITS).to(tl.int64)
    found = tl.zeros((), tl.int64)
    for known in range(0, SIGNIFICANT, BITS):
        candidates = found + (digits << tl.maximum(32 - BITS - known, 0))
        bounds = _float_of(candidates)[:, None]
        kept = tl.zeros((2**BITS, TILE), tl.float32)
        for first in tl.range(0, VOCAB, TILE, num_stages=_STAGES):
            scores = _tile(row, first, VOCAB, TILE)[None, :]
            weights = tl.exp((scores - peak) * scale) if WEIGHED else 1.0
            kept += tl.where(scores >= bounds, weights, 0.0)
        found = tl.max(tl.where(tl.sum(kept, 1) >= goal, candidates, found))
    bound = _float_of(found)
    return tl.where(bound == bound, bound, -_INFINITY)  # the first places in the order are NaNs


@triton.jit
def _weight_of_best(
    row: tl.tensor,
    floor: tl.tensor,
    top_k: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Adds up the weights of the `top_k` best scores. Ties may have put more than that above the `floor`."""
    total = tl.zeros((TILE,), tl.float32)
    count = tl.zeros((TILE,), tl.int32)
    least = tl.full((TILE,), 1, tl.float32)
    for first in tl.range(0, VOCAB, TILE, num_stages=_STAGES):
        scores = _tile(row, first, VOCAB, TILE)
        weights = tl.exp((scores - peak) * scale)
        kept = (scores >= floor) & (weights > 0)
        total += tl.where(kept, weights, 0.0)
        count += kept.to(tl.int32)
        least = tl.minimum(least, tl.where(kept, weights, 1.0))
    return tl.sum(total) - tl.maximum(tl.sum(count) - top_k, 0) * tl.min(least)


@triton.jit
def _exponential(tokens: tl.tensor, key: tl.tensor) -> tl.tensor:
    bits = tokens.to(tl.uint32, bitcast=True)
    for word in tl.static_range(2):
        bits += tl.load(key + word).to(tl.uint32, bitcast=True)
        bits = (bits ^ bits >> 16) * 0x21F0AAAD
        bits = (bits ^ bits >> 15) * 0x735A2D97
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # This is -log1p(-uniform). The quotient puts back the bits that the subtraction rounds away.
    rest = 1 - uniform
    return tl.where(rest == 1, uniform, -tl.log(rest) * uniform / tl.maximum(1 - rest, 2.0**-31))


@triton.jit
def _draw(
    row: tl.tensor,
    header: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    SIGNIFICANT: tl.constexpr,
) -> tl.tensor:
    peak, token = _peak(row, VOCAB, TILE)
    temperature = _float_at(header + _TEMPERATURE)
    if tl.abs(peak) == _INFINITY:
        token = -1
    elif temperature >= _GREEDY_BELOW:
        scale = 1 / temperature
        top_k = _float_at(header + _TOP_K)
        top_k = tl.where(top_k > 0, top_k, VOCAB)
        floor = tl.full((), -_INFINITY, tl.float32)
        if top_k < VOCAB:
            floor = _threshold(row, top_k, peak, scale, VOCAB, TILE, BITS, SIGNIFICANT, False)
        top_p = _float_at(header + _TOP_P)
        if top_p < 1:
            # The best score weighs 1, and is kept even with a top_p of 0.
            goal = tl.maximum(top_p * _weight_of_best(row, floor, top_k, peak, scale, VOCAB, TILE), 1.0)
            nucleus = _threshold(row, goal, peak, scale, VOCAB, TILE, BITS, SIGNIFICANT, True)
            floor = tl.maximum(floor, nucleus)

        min_p = _float_at(header + _MIN_P)
        best = tl.full((TILE,), -_INFINITY, tl.float32)
        tokens = tl.zeros((TILE,), tl.int32)
        for first in tl.range(0, VOCAB, TILE, num_stages=_STAGES):
            scores = _tile(row, first, VOCAB, TILE)
            shifted = (scores - peak) / temperature
            kept = (scores >= floor) & (tl.exp(shifted) >= min_p)
            own = first + tl.arange(0, TILE)
            noisy = tl.where(kept, shifted - tl.log(_exponential(own, header + _FIRST_KEY)), -_INFINITY)
            tokens = tl.where(noisy > best, own, tokens)
            best = tl.maximum(best, noisy)
        _, token = _first_best(best, tokens, VOCAB)
    return token


@triton.jit
def _sample(
    logits: tl.tensor,
    scores: tl.tensor,
    words: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    BITS: tl.constexpr,
    SIGNIFICANT: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    header = words + sample * _HEADER
    logits += sample * STRIDE
    line = tl.load(header + _SCORES).to(tl.int64)
    if line < 0:
        token = _draw(logits, header, VOCAB, TILE, BITS, SIGNIFICANT)
    else:
        _process(logits, scores + line * VOCAB, words, header, VOCAB, TILE)
        token = _draw(scores + line * VOCAB, header, VOCAB, TILE, BITS, 32)
    tl.store(tokens + sample, token)


@triton.jit(do_not_specialize=["count"])
def _logprobs(
    logits: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    count: int,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64)
    logits += sample * STRIDE
    peak, _ = _peak(logits, VOCAB, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for first in tl.range(0, VOCAB, TILE, num_stages=_STAGES):
        total += tl.exp(_tile(logits, first, VOCAB, TILE) - peak)
    log_total = tl.log(tl.sum(total))
    for first in range(0, count, 32):
        entries = first + tl.arange(0, 32)
        tokens = tl.load(ids + sample * count + entries, entries < count, 0)
        logprobs = tl.load(logits + tokens).to(tl.float32) - peak - log_total
        logprobs = tl.where(logprobs > _LOWEST_LOGPROB, logprobs, _LOWEST_LOGPROB)  # which a NaN is not
        tl.store(values + sample * count + entries, logprobs, entries < count)


def sample(logits: Tensor, scores: Tensor, words: Tensor, tokens: Tensor, tiles: SamplerTiles) -> Launch:
    """`scores` has room for the samples with logits processors, and `words` come from `draws.pack`."""
    search = {"BITS": tiles.bits, "SIGNIFICANT": _SIGNIFICANT_BITS[logits.dtype]}
    return Launch(_sample, (len(logits),), (logits, scores, words, tokens), _shape(logits, tiles) | search)


def logprobs(logits: Tensor, ids: Tensor, values: Tensor, tiles: SamplerTiles) -> Launch:
    return Launch(_logprobs, (len(logits),), (logits, ids, values, ids.shape[1]), _shape(logits, tiles))


def _shape(logits: Tensor, tiles: SamplerTiles) -> dict[str, int]:
    return {
        "STRIDE": logits.stride(0),
        "VOCAB": logits.shape[1],
        "TILE": tiles.tokens,
        "num_warps": tiles.warps,
    }
