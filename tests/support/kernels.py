"""A back end's kernels beside the reference's. Native code, Triton's interpreter and a GPU run the same."""

import random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from disagg_worker.kernels.interface import (
    GELU_TANH,
    NOT_HELD,
    SILU,
    UNSCALED,
    Activation,
    AttentionShape,
    AttentionSpec,
    DeltaRule,
    HeadNorm,
    KVScales,
    LatentNorm,
    RouterTerms,
    Routing,
    WideNorm,
)
from disagg_worker.kernels.kv_cache import KVCache, KVGroup
from disagg_worker.kernels.quantized import WHOLE_ROW, Code, Quantized, Scaling
from disagg_worker.kernels.reference import sampling
from disagg_worker.kernels.reference.backend import ReferenceBackend
from disagg_worker.model.inputs import Inputs, Layout
from disagg_worker.model.quantization.matrices import sorted_by_group, stacked
from disagg_worker.model.slots import BlockTables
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
    stack = torch.stack([matrix, matrix.flip(0), -matrix])
    by_head = _activations(backend, device, dtype, rows, 3, inputs)
    ours = backend.linear_by_head(by_head, backend.pack_matrix(stack))
    assert_close(ours, torch.einsum("thi,hoi->tho", _exact_copy(by_head), _exact_copy(stack)), ours.dtype)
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
    gate, up = _exact_copy(gate_up).chunk(2, dim=1)
    assert_close(backend.activate(gate_up, SILU), F.silu(gate) * up, dtype)
    assert_close(backend.activate(gate_up, GELU_TANH), F.gelu(gate, approximate="tanh") * up, dtype)
    clamped = Activation(slope=1.702, offset=1, limit=0.7)
    assert_close(backend.activate(gate_up, clamped), REFERENCE.activate(_exact_copy(gate_up), clamped), dtype)

    def check_in_place(operation, *arguments):
        ours = _activations(backend, device, dtype, 3, width) * 3
        theirs = _exact_copy(ours)
        getattr(backend, operation)(ours, *arguments)
        getattr(REFERENCE, operation)(
            theirs, *(_exact_copy(a) if torch.is_tensor(a) else a for a in arguments)
        )
        assert_close(ours, theirs, dtype)

    check_in_place("gate", update, True)
    check_in_place("gate", update[:, :1].contiguous(), False)
    check_in_place("add", update)
    check_in_place("soft_cap", 2.5)
    _check_wide_norm(backend, device, dtype, width)


def _check_wide_norm(backend, device, dtype, keys):
    qkv = _activations(backend, device, dtype, 3, 4 * keys)
    norm = WideNorm(_activations(backend, device, dtype, 3 * keys), 2 * keys, keys, ranks=2, eps=1e-5)
    their_qkv, their_norm = _exact_copy(qkv), norm._replace(weight=_exact_copy(norm.weight))
    sums = backend.square_sums(qkv, norm)
    assert_close(sums, REFERENCE.square_sums(their_qkv, their_norm), torch.float32)
    backend.wide_norm(qkv, sums, norm)
    REFERENCE.wide_norm(their_qkv, _exact_copy(sums), their_norm)
    assert_close(qkv, their_qkv, dtype)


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
    terms = RouterTerms(torch.randn(count) / 4, torch.rand(count)) if routing.sigmoid else RouterTerms()
    expected = REFERENCE.route(_exact_copy(logits[:-1]), routing, terms, held)
    terms = RouterTerms(*(each.to(device) for each in terms if each is not None))
    broken = backend.route(logits, routing, terms, held)
    in_use = broken.places[broken.places != NOT_HELD]
    assert sorted(in_use.tolist()) == list(range(broken.starts[-1]))
    routes = backend.route(logits[:-1], routing, terms, held)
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

    matrices += [torch.randn(len(held), inner).to(dtype)] if routing.normalized else []

    def mixed(backend, routes, x, shared, up, down, bias=None):
        middle = backend.grouped_linear(x, backend.pack_matrix(up, bias), routes, by_token=True)
        outputs = backend.grouped_linear(middle, backend.pack_matrix(down), routes, by_token=False)
        return backend.combine(outputs, routes, shared if routing.sigmoid else None)

    ours = mixed(backend, routes, x, shared, *(each.to(device) for each in matrices))
    assert ours.isfinite().all()
    assert_close(ours, mixed(REFERENCE, expected, *map(_exact_copy, (x, shared, *matrices))), dtype)


# A code, a group size, the scales' type, and what else it has.
CODINGS = {
    "int4 with zero points": (Code.INT4, 32, torch.float16, "zeros"),
    "int4 with an order": (Code.INT4, 24, torch.bfloat16, "order"),
    "int8 by channel": (Code.INT8, WHOLE_ROW, torch.float32, ""),
    "fp8 by block": (Code.FLOAT8, 128, torch.float32, ""),
    "mxfp4": (Code.FLOAT4, 32, torch.bfloat16, ""),
    "nvfp4": (Code.FLOAT4, 16, torch.float8_e4m3fn, "factors"),
}


def random_quantized(name, outputs, inputs, dtype, device="cpu", seed=0):
    """Every code occurs, but for FP8's NaN."""
    code, group_size, scale_dtype, extra = CODINGS[name]
    torch.manual_seed(seed)
    codes = torch.randint(2**code.bits, (outputs, inputs), dtype=torch.uint8)
    if code is Code.FLOAT8:
        codes[codes & 127 == 127] = 0
    groups = (outputs, -(-inputs // group_size))
    typical = {Code.INT8: 70, Code.FLOAT8: 100}.get(code, 4) * inputs**0.5
    scaling = Scaling(
        code=code,
        group_size=group_size,
        scales=((0.5 + torch.rand(groups)) / (1 if extra == "factors" else typical)).to(scale_dtype),
        zeros=torch.randint(5, 11, groups, dtype=torch.uint8) if extra == "zeros" else None,
        factors=torch.rand(outputs, 1) / typical if extra == "factors" else None,
    )
    matrix = Quantized(codes.to(device), scaling.by_output(lambda each: each.to(device)), inputs, dtype)
    if extra != "order":
        return matrix
    return sorted_by_group(matrix, torch.randint(groups[1], (inputs,)), slice(None))


def check_quantized(backend, device, dtype, name, rows, inputs, outputs):
    """A product with one matrix of codes, and one with the chosen ones of a stack."""
    ours, theirs = (
        [random_quantized(name, outputs, inputs, *where, seed) for seed in range(3)]
        for where in ((dtype, device), (torch.float32, "cpu"))
    )
    x = _activations(backend, device, dtype, rows, inputs)
    bias, logits = torch.randn(3, outputs).to(dtype), _activations(backend, device, dtype, rows, 3)

    def products(backend, matrices, x, bias, logits):
        routes = backend.route(logits, Routing(chosen=2), RouterTerms(), range(3))
        stack = backend.pack_matrix(stacked(matrices, ""), bias)
        grouped = backend.grouped_linear(x, stack, routes, by_token=True)
        dense = backend.linear(x, backend.pack_matrix(matrices[0], bias[0]))
        return backend.side_by_side([dense, backend.combine(grouped, routes, None)])

    result = products(backend, ours, x, bias.to(device), logits)
    assert_close(result, products(REFERENCE, theirs, *map(_exact_copy, (x, bias, logits))), result.dtype)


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
        new_blocks=[np.array(blocks, np.int64)],
        scored=np.zeros((0, 2), np.int64),
    )


def batch_of(spans, block_size, device, partitioner=None):
    plan = plan_of(spans)
    longest = block_size * max(len(span.blocks) for span in spans)
    tables = BlockTables(len(spans), longest, block_size, torch.device(device))
    tables.update_host(*plan.new_blocks)
    tables.update_device(*plan.new_blocks)
    last_samples = torch.zeros(len(spans), dtype=torch.int32, device=device)
    inputs = Inputs(tables, last_samples, len(plan.tokens), partitioner, padding_block=0)
    return inputs.load(inputs.pack(Layout.of(plan)))


def empty_cache(blocks, kv_heads, size, block_size, dtype, device="cpu", layers=2, kind="full"):
    group = KVGroup(
        kind=kind, layers=tuple(range(layers)), heads=range(kv_heads), head_size=size, dtype=dtype
    )
    return KVCache.allocate(group, blocks, block_size, torch.device(device))


def _filled_caches(spans, kv_heads, size, block_size, dtype, device, window=None, kind="full"):
    """Returns ours and the reference's. Places that are unwritten, or behind a row's window, hold NaN."""
    shape = (sum(len(span.blocks) for span in spans), kv_heads, size, block_size)
    cache, their_cache = (
        empty_cache(*shape, dtype, device, kind=kind),
        empty_cache(*shape, torch.float32, kind=kind),
    )
    cache.data.view(dtype).normal_()
    for span in spans:
        for index, block in enumerate(span.blocks):
            cached = span.old - index * block_size
            cache.by_layer()[1][block, :, :, max(0, cached) :] = torch.nan
            cache.by_layer()[1][block, :, :, : max(0, cached + 1 - window) if window else 0] = torch.nan
    their_cache.data.view(torch.float32).copy_(cache.data.view(dtype))
    return cache, their_cache


def _random_rope(spans, size):
    angles = torch.rand(max(span.old + span.new for span in spans), size // 2) * 7
    return torch.stack([angles.cos(), angles.sin()], 1)


def _assert_same(result, expected, cache, their_cache):
    dtype = cache.group.dtype
    assert result.isfinite().all()
    assert_close(result, expected, dtype)
    assert_close(cache.data.view(dtype), their_cache.data.view(torch.float32), dtype)


def check_attention(
    backend, device, dtype, spans, heads, kv_heads, size, block_size=16, normed=False, window=None
):
    """RoPE, the KV write and attention. With a window come sinks, if it is even, and a norm of the values."""
    torch.manual_seed(0)
    spans = scattered(spans, block_size)
    cache, their_cache = _filled_caches(spans, kv_heads, size, block_size, dtype, device, window)
    rope = _random_rope(spans, size)
    qkv = _activations(backend, device, dtype, sum(span.new for span in spans), heads + 2 * kv_heads, size)
    scales = [backend.pack_vector((1 + 0.2 * torch.randn(size)).to(device, dtype)) for _ in "qk"]
    sinks = 3 * torch.randn(heads) if window and window % 2 == 0 else None

    def attend(backend, qkv, cache, scales):
        partitioner = backend.partitioner(AttentionShape(heads, kv_heads, size, qkv.dtype, window))
        batch, layer = batch_of(spans, block_size, qkv.device, partitioner), cache.by_layer()[1]
        norm = HeadNorm(*scales, 1e-6, values=bool(window)) if normed else None
        query = backend.rope_and_write(qkv, layer, batch, rope.to(qkv.device), norm, UNSCALED)
        spec = AttentionSpec(0.8 * size**-0.5, window, None if sinks is None else sinks.to(qkv.device))
        return backend.attention(query, layer, batch, spec)

    expected = attend(REFERENCE, _exact_copy(qkv), their_cache, map(_exact_copy, scales))
    _assert_same(attend(backend, qkv, cache, scales), expected, cache, their_cache)


def check_latent_attention(backend, device, dtype, spans, heads, rank, rotated):
    torch.manual_seed(0)
    spans, size = scattered(spans, 16), rank + rotated
    cache, their_cache = _filled_caches(spans, 1, size, 16, dtype, device, kind="latent")
    rope, tokens = _random_rope(spans, rotated), sum(span.new for span in spans)
    given = [
        _activations(backend, device, dtype, *shape)
        for shape in ((tokens, heads, size), (tokens, size), (rank,))
    ]

    def attend(backend, cache, query, key, norm):
        partitioner = backend.partitioner(AttentionShape(heads, 1, size, query.dtype, latent=rank))
        batch, layer = batch_of(spans, 16, query.device, partitioner), cache.by_layer()[1]
        backend.write_latent(
            query, key, layer, batch, rope.to(query.device), LatentNorm(norm, 1e-6), UNSCALED
        )
        return backend.attention(query, layer, batch, AttentionSpec(size**-0.5, latent=rank))

    expected = attend(REFERENCE, their_cache, *map(_exact_copy, given))
    _assert_same(attend(backend, cache, *given), expected, cache, their_cache)


def check_float8_cache(backend, device, dtype, spans, size, rank=None):
    """RoPE turns nothing here, so that both sides round the same numbers. With a `rank` it holds latents."""
    torch.manual_seed(0)
    spans, kind = scattered(spans, 16), "latent" if rank else "full"
    shape = (sum(len(span.blocks) for span in spans), 1, size, 16, torch.float8_e4m3fn)
    cache, their_cache = (empty_cache(*shape, where, kind=kind) for where in (device, "cpu"))
    their_cache.data.random_(127).add_(torch.randint(2, their_cache.data.shape, dtype=torch.uint8) * 128)
    cache.data.copy_(their_cache.data)
    rope = _random_rope(spans, size - (rank or 0)).zero_()
    rope[:, 0] = 1
    qkv = _activations(backend, device, dtype, sum(span.new for span in spans), 4, size)
    qkv[:, 2:, ::3] /= 4096  # to FP8's subnormal numbers
    scales = KVScales(2**-8, 2**-8 if rank else 2**-7)

    def attend(backend, qkv, cache):
        partitioner = backend.partitioner(AttentionShape(2, 1, size, qkv.dtype, latent=rank))
        batch, layer = batch_of(spans, 16, qkv.device, partitioner), cache.by_layer()[1]
        if rank:
            query, norm = (
                qkv[:, :2].contiguous(),
                LatentNorm(torch.full([rank], 2.0**32).to(qkv.device), 2.0**64),
            )  # it changes nothing
            backend.write_latent(
                query, qkv[:, 2].contiguous(), layer, batch, rope.to(qkv.device), norm, scales
            )
        else:
            query = backend.rope_and_write(qkv, layer, batch, rope.to(qkv.device), None, scales)
        return backend.attention(
            query, layer, batch, AttentionSpec(size**-0.5, latent=rank, kv_scales=scales)
        )

    assert_close(attend(backend, qkv, cache), attend(REFERENCE, _exact_copy(qkv), their_cache), dtype)
    numbers = (each.data.cpu().view(torch.float8_e4m3fn).float() for each in (cache, their_cache))
    assert torch.equal(*numbers)


def state_spans(spans):
    """Every other row writes the block that it reads."""
    return [Span(*span, [2 * row, 2 * row + row % 2]) for row, span in enumerate(spans)]


def random_rule(shape, device="cpu"):
    heads = shape.key_heads * shape.group
    constants = (
        torch.randn(shape.taps, shape.key_heads * shape.channels) / 2,
        torch.rand(heads) / 4,
        torch.randn(heads),
    )
    return DeltaRule(shape, *(each.to(device) for each in constants))


def check_delta_rule(backend, device, dtype, spans, shape):
    """A state that a row must not read holds NaN."""
    torch.manual_seed(0)
    spans, rule, tokens = state_spans(spans), random_rule(shape), sum(new for _, new in spans)
    states = torch.full((2 * len(spans), shape.key_heads, 2, shape.state_size), torch.nan)
    for span in spans:
        if span.old:
            states[span.blocks[0], :, 1] = torch.randn(shape.key_heads, shape.state_size) / 4
            before_the_sequence = max(0, shape.taps - 1 - span.old) * shape.channels
            states[span.blocks[0], :, 1, shape.memory_size :][:, :before_the_sequence] = 0
    widths = (shape.key_heads * shape.channels, 2 * len(rule.rates))
    given = [_activations(backend, device, dtype, tokens, width) for width in widths]

    def scan(backend, states, x, gates):
        batch = batch_of(spans, 2**16, x.device, backend.partitioner(shape))
        on_device = DeltaRule(shape, *(each.to(x.device) for each in rule[1:]))
        return backend.delta_rule(x, gates, on_device, states[:, :, 1], batch)

    own_states = states.to(device, copy=True)
    result = scan(backend, own_states, *given)
    assert result.isfinite().all()
    assert_close(result, scan(REFERENCE, states, *map(_exact_copy, given)), dtype)
    assert_close(own_states, states, dtype)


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
