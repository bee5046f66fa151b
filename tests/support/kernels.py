"""A back end's kernels beside the reference's. Native code, Triton's interpreter and a GPU run the same."""

import random
from typing import NamedTuple

import numpy as np
import torch

from disagg_worker.kernels.interface import NOT_HELD, AttentionShape, HeadNorm, Routing
from disagg_worker.kernels.kv_cache import KVCache, KVGroup
from disagg_worker.kernels.reference import sampling
from disagg_worker.kernels.reference.backend import ReferenceBackend
from disagg_worker.model.inputs import Inputs, Layout
from disagg_worker.model.slots import Slots
from disagg_worker.plan import LAST_RESORT, Biases, LogitsProcessors, Penalties, Plan, SamplerSettings

TOLERANCE = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}
REFERENCE = ReferenceBackend()


def assert_close(ours, theirs, dtype):
    torch.testing.assert_close(
        ours.float().cpu(), theirs, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype], equal_nan=True
    )


def _exact_copy(tensor):
    return tensor.to("cpu", torch.float32, copy=True)


def _activations(backend, device, dtype, *shape):
    """Numbers that the model's dtype can hold, in the dtype that the back end computes with."""
    return backend.pack_vector(torch.randn(shape).to(device, dtype))


def check_product(backend, device, dtype, rows, inputs, outputs, *, stored=None):
    """The product, with and without a bias, and the same weight as an embedding."""
    torch.manual_seed(rows)
    matrix = (torch.randn(outputs, inputs) / inputs**0.5).to(stored or dtype).to(device, dtype)
    x = _activations(backend, device, dtype, rows, inputs)
    for bias in (None, torch.randn(outputs).to(device, dtype)):
        theirs = REFERENCE.pack_matrix(_exact_copy(matrix), None if bias is None else _exact_copy(bias))
        ours = backend.linear(x, backend.pack_matrix(matrix, bias))
        # Only the result is rounded, so it is as close as its own dtype allows.
        assert_close(ours, REFERENCE.linear(_exact_copy(x), theirs), ours.dtype)
    tokens, own = torch.arange(outputs + 6, dtype=torch.int32), range(3, 3 + outputs)
    embedded = backend.embed(tokens.to(device), backend.pack_matrix(matrix), own)
    assert torch.equal(_exact_copy(embedded), REFERENCE.embed(tokens, theirs, own))


def check_pointwise(backend, device, dtype, width):
    torch.manual_seed(width)
    x, update, gate_up = (_activations(backend, device, dtype, 3, n) for n in (width, width, 2 * width))
    weight = backend.pack_vector((1 + 0.2 * torch.randn(width)).to(device, dtype))
    their_x, their_weight = _exact_copy(x), _exact_copy(weight)
    assert_close(backend.rms_norm(x, weight, 1e-5), REFERENCE.rms_norm(their_x, their_weight, 1e-5), dtype)
    theirs = REFERENCE.rms_norm(their_x, their_weight, 1e-5, _exact_copy(update))
    assert_close(backend.rms_norm(x, weight, 1e-5, update), theirs, dtype)
    assert_close(x, their_x, dtype)
    gate_up[0, 0], gate_up[1, 0] = 88.5, -88.5  # at the edges of what an exponential can hold
    assert_close(backend.silu_mul(gate_up), REFERENCE.silu_mul(_exact_copy(gate_up)), dtype)


# A number of experts, how they are chosen, and those that the rank holds.
ROUTINGS = {
    "softmax": (8, Routing(chosen=2), range(8)),
    "unnormalized, a rank's part": (12, Routing(chosen=3, normalized=False), range(4, 8)),
    "sigmoid": (5, Routing(chosen=5, sigmoid=True, scale=2.5), range(5)),
    "groups": (24, Routing(chosen=4, sigmoid=True, scale=1.5, groups=4, chosen_groups=2), range(12, 24)),
}


def check_experts(backend, device, dtype, name, tokens, hidden, inner):
    """Routing, both grouped products and their sum. Unchosen experts hold NaN, and so does one token."""
    count, routing, held = ROUTINGS[name]
    torch.manual_seed(tokens)
    logits = _activations(backend, device, dtype, tokens + 1, count)
    logits[::3] = logits[::3].round()  # ties
    logits[-1] = torch.nan
    correction = torch.randn(count) / 4 if routing.sigmoid else None
    expected = REFERENCE.route(_exact_copy(logits[:-1]), routing, correction, held)
    correction = None if correction is None else correction.to(device)
    broken = backend.route(logits, routing, correction, held)
    in_use = broken.places[broken.places != NOT_HELD]
    assert sorted(in_use.tolist()) == list(range(broken.starts[-1]))
    routes = backend.route(logits[:-1], routing, correction, held)
    assert routes.starts.tolist() == expected.starts.tolist()
    assert routes.places.tolist() == expected.places.tolist()
    assert_close(routes.weights, expected.weights, torch.float32)

    matrices = [
        torch.randn(len(held), *shape) / shape[1] ** 0.5 for shape in ((inner, hidden), (hidden, inner))
    ]
    matrices = [
        each.to(dtype).masked_fill((expected.starts.diff() == 0)[:, None, None], torch.nan)
        for each in matrices
    ]
    x, shared = (_activations(backend, device, dtype, tokens, hidden) for _ in range(2))

    def mixed(backend, routes, x, shared, up, down):
        middle = backend.grouped_linear(x, backend.pack_matrix(up), routes, by_token=True)
        outputs = backend.grouped_linear(middle, backend.pack_matrix(down), routes, by_token=False)
        return backend.combine(outputs, routes, shared if routing.sigmoid else None)

    ours = mixed(backend, routes, x, shared, *(each.to(device) for each in matrices))
    assert ours.isfinite().all()
    assert_close(ours, mixed(REFERENCE, expected, *map(_exact_copy, (x, shared, *matrices))), dtype)


class Span(NamedTuple):
    old: int
    new: int
    blocks: list[int]


def scattered(spans, block_size):
    """Gives each (tokens in the cache, new tokens) its blocks, in no order."""
    counts = [-(-(old + new) // block_size) for old, new in spans]
    free = random.Random(0).sample(range(sum(counts)), sum(counts))
    return [Span(*span, [free.pop() for _ in range(n)]) for span, n in zip(spans, counts, strict=True)]


def plan_of(spans, samples=0):
    """The slots are in the reverse order of the rows."""
    slots = list(reversed(range(len(spans))))
    blocks = [
        (slot, *entry) for slot, span in zip(slots, spans, strict=True) for entry in enumerate(span.blocks)
    ]
    return Plan(
        slots=np.array(slots, np.int64),
        starts=np.array([span.old for span in spans], np.int64),
        counts=np.array([span.new for span in spans], np.int64),
        samples=np.full(len(spans), samples, np.int64),
        tokens=np.zeros(sum(span.new for span in spans), np.int64),
        joined=[(slot, SamplerSettings()) for slot in slots],
        new_blocks=np.array(blocks, np.int64),
        scored=np.zeros((0, 2), np.int64),
    )


def batch_of(spans, block_size, device, partitioner=None):
    plan = plan_of(spans)
    slots = Slots(len(spans), max(len(span.blocks) for span in spans), torch.device(device))
    slots.update_host(plan)
    slots.update_device(plan)
    inputs = Inputs(slots, len(spans), len(plan.tokens), block_size, partitioner, padding_block=0)
    return inputs.load(inputs.pack(Layout.of(plan)))


def empty_cache(blocks, kv_heads, size, block_size, dtype, device="cpu", layers=2):
    group = KVGroup(layers=tuple(range(layers)), heads=range(kv_heads), head_size=size, dtype=dtype)
    return KVCache.allocate(group, blocks, block_size, torch.device(device))


def check_attention(backend, device, dtype, spans, heads, kv_heads, size, block_size=16, normed=False):
    """RoPE, the KV write and attention, over a cache whose unwritten places hold NaN."""
    torch.manual_seed(0)
    spans = scattered(spans, block_size)
    shape = (sum(len(span.blocks) for span in spans), kv_heads, size, block_size)
    cache, their_cache = empty_cache(*shape, dtype, device), empty_cache(*shape, torch.float32)
    cache.data.view(dtype).normal_()
    for span in spans:
        for index, block in enumerate(span.blocks):
            cache.by_layer()[1][block, :, :, max(0, span.old - index * block_size) :] = torch.nan
    their_cache.data.view(torch.float32).copy_(cache.data.view(dtype))
    angles = torch.rand(max(span.old + span.new for span in spans), size // 2) * 7
    rope = torch.stack([angles.cos(), angles.sin()], 1)
    qkv = _activations(backend, device, dtype, sum(span.new for span in spans), heads + 2 * kv_heads, size)
    scales = [backend.pack_vector((1 + 0.2 * torch.randn(size)).to(device, dtype)) for _ in "qk"]

    def attend(backend, qkv, cache, scales):
        partitioner = backend.partitioner(AttentionShape(heads, kv_heads, size, qkv.dtype))
        batch, layer = batch_of(spans, block_size, qkv.device, partitioner), cache.by_layer()[1]
        norm = HeadNorm(*scales, 1e-6) if normed else None
        return backend.attention(
            backend.rope_and_write(qkv, layer, batch, rope.to(qkv.device), norm),
            layer,
            batch,
            0.8 * size**-0.5,
        )

    expected = attend(REFERENCE, _exact_copy(qkv), their_cache, map(_exact_copy, scales))
    result = attend(backend, qkv, cache, scales)
    assert result.isfinite().all()
    assert_close(result, expected, dtype)
    assert_close(cache.data.view(dtype), their_cache.data.view(torch.float32), dtype)


def _processors(chance, rows, vocabulary):
    """Gives about half of the rows from the ninth on a bias, a penalty or a mask, or several of them."""

    def some_tokens():
        return chance.sample(range(vocabulary), chance.randint(1, max(1, vocabulary // 2)))

    processors = LogitsProcessors()
    for row in range(8, rows):
        if chance.random() < 0.2:
            amounts = {token: chance.choice([-2.5, 1, 4, LAST_RESORT]) for token in some_tokens()}
            processors.biases.append((row, Biases.of(amounts)))
        if chance.random() < 0.2:
            tokens = np.array(some_tokens())
            counts = np.array([chance.randint(0, 3) for _ in tokens])
            processors.penalties.append(Penalties(row, tokens, counts, 1.25, -1.5, 0.5))
        if chance.random() < 0.2:
            allowed = np.isin(np.arange(vocabulary), [0, *some_tokens()])
            processors.masks[row] = np.packbits(allowed, bitorder="little").tobytes()
    return processors


def check_sampling(backend, vocabulary, device="cpu", dtype=torch.float32, rows=96):
    """Every mix of filters and processors draws the reference's token, with ties and broken rows too."""
    chance = random.Random(vocabulary)
    torch.manual_seed(vocabulary)
    scores = torch.randn(rows, vocabulary) * 3
    scores[::3] = scores[::3].round()
    scores[1::4, 1:][torch.rand(rows // 4, vocabulary - 1) < 0.7] = -torch.inf
    scores[5, -1], scores[6], scores[7, 0] = torch.nan, -torch.inf, torch.inf
    logits = scores.to(device, dtype)
    scores = _exact_copy(logits)
    choices = [(0, 0.3, 1, 1, 2.5), (0, 0, 0.05, 1), (1, 1, 0.9, 0.31, 0), (0, 0, 1, 7, 2**31 - 1)]
    settings = np.array([[chance.choice(each) for each in choices] for _ in range(rows)], np.float32)
    keys = np.array([[chance.getrandbits(32) for _ in "ab"] for _ in range(rows)], np.uint32).view(np.int32)
    processors = _processors(chance, rows, vocabulary)
    tokens = backend.sample(logits, settings, keys, processors)
    assert tokens.tolist() == REFERENCE.sample(scores, settings, keys, processors).tolist()
    assert tokens[5:8].tolist() == [-1] * 3
    for alternatives in (0, min(20, vocabulary)):
        ids, values = (each.cpu() for each in backend.logprobs(logits, tokens, alternatives))
        # Over a real vocabulary, torch's own sum in float32 is further off than the tolerance.
        assert_close(
            values, sampling.logprobs(scores.double(), tokens.cpu(), alternatives)[1].float(), torch.float32
        )
        expected = scores[8:].double().log_softmax(-1).clamp(min=-9999).gather(1, ids[8:])
        assert_close(values[8:], expected.float(), torch.float32)
        assert all(len(set(line[1:])) == alternatives for line in ids.tolist())
