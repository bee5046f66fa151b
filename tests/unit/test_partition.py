"""How a step's attention is divided among a GPU's programs, and how steps are padded for its graphs."""

from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from disagg_worker.kernels.interface import AttentionShape, Rows
from disagg_worker.kernels.triton.partition import WHOLE, Merges, Partitioner, Pieces, WorkList
from disagg_worker.kernels.triton.tiles import attention_tiling
from disagg_worker.model.graphs import graph_sizes

LLAMA_8B = AttentionShape(32, 8, 128, torch.bfloat16)
H100 = 132


def partition(spans, shape=LLAMA_8B, processors=H100):
    """A span is (tokens in the cache, new tokens). Returns each pass with its pieces, and the merges."""
    old, counts = np.array(spans).T
    rows = Rows(np.arange(len(spans)), counts, old + counts, counts.max() == 1)
    partitioner = Partitioner(shape, attention_tiling(shape), processors)
    work = partitioner.partition(rows)
    assert len(work) <= partitioner.capacity(counts.sum())

    def lines(work_list, kind):
        start, count = work[2 * work_list :][:2]
        width = len(kind._fields)
        return [kind(*line) for line in work[start : start + count * width].reshape(-1, width).tolist()]

    passes = {each: lines(each.work_list, Pieces) for each in partitioner.passes(rows.decode_only)}
    return passes, lines(WorkList.MERGES, Merges)


def keys_of(pieces):
    return [piece.end_key - piece.first_key for piece in pieces]


@given(
    st.lists(
        st.tuples(st.integers(0, 40000), st.sampled_from([1, 1, 1, 2, 5, 9, 70, 300])),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([(32, 8), (9, 3), (4, 4), (28, 4), (40, 1)]),
    st.sampled_from([1, 58, H100]),
)
def test_each_token_meets_each_of_its_keys_once_and_merges_its_own_partials(spans, heads, processors):
    passes, merges = partition(spans, AttentionShape(*heads, 128, torch.bfloat16), processors)
    expected = [(slot, old + index) for slot, (old, new) in enumerate(spans) for index in range(new)]
    runs, partials = [[] for _ in expected], [[] for _ in expected]
    for launch, pieces in passes.items():
        for piece in pieces:
            assert piece.tokens <= launch.tile_tokens
            assert piece.first_key % launch.tiles.keys == 0 and piece.first_key <= piece.position
            for index in range(piece.tokens):
                token = piece.first_token + index
                assert (piece.slot, piece.position + index) == expected[token]
                runs[token].append((piece.first_key, min(piece.end_key, piece.position + index + 1)))
                partials[token] += [] if piece.partial == WHOLE else [piece.partial + index]
    for (_, position), own in zip(expected, map(sorted, runs), strict=True):
        assert [0, *(end for _, end in own)] == [*(first for first, _ in own), position + 1]
    merged = {m.token: [m.first_partial + m.stride * part for part in range(m.partials)] for m in merges}
    assert merged == {token: sorted(partials[token]) for token, own in enumerate(runs) if len(own) > 1}
    uses = Counter(index for own in partials for index in own)
    assert set(uses.values()) <= {1}
    assert max(uses, default=0) < sum(launch.most_partials for launch in passes)


def test_one_long_row_among_short_ones_is_spread_over_the_gpu():
    [pieces] = partition([(32767, 1)] + [(499, 1)] * 64)[0].values()
    one_multiprocessors_share = (32768 + 64 * 500) * LLAMA_8B.kv_heads / H100
    assert max(keys_of(pieces)) < one_multiprocessors_share / 3
    assert keys_of(pieces) == sorted(keys_of(pieces), reverse=True)


def test_a_large_even_batch_is_not_split():
    passes, merges = partition([(1023, 1)] * 256)
    assert ([len(pieces) for pieces in passes.values()], merges) == ([256], [])


def test_a_short_prompt_on_a_long_prefix_reads_it_once_for_each_tile_and_fills_the_gpu():
    _, wide = partition([(499, 1)] * 64 + [(16000, 190)])[0].values()
    assert sum(keys_of(wide)) <= 6 * 16190
    assert len(wide) * LLAMA_8B.kv_heads >= 2 * H100


def test_a_row_with_drafts_reads_its_keys_once():
    narrow, wide = partition([(4000, 5)] * 200)[0].values()
    assert (sum(keys_of(narrow)), wide) == (200 * 4005, [])


def test_a_long_prompts_grid_is_mostly_real_tiles_whatever_is_beside_it():
    _, (launch, pieces) = partition([(0, 4096)] + [(0, 20)] * 50)[0].items()
    assert launch.programs(4096 + 50 * 20) < 1.25 * len(pieces)


def test_a_step_is_padded_by_fewer_than_eight_tokens_or_less_than_an_eighth():
    sizes = graph_sizes(2048)
    assert graph_sizes(20) == [1, 2, 4, 8, 16, 20]
    assert len(sizes) < 60
    for tokens in range(1, 2049):
        assert min(size for size in sizes if size >= tokens) - tokens < max(8, tokens / 8)
