import pytest

from disagg_worker.model.gpu import GpuMemory

GIB = 2**30
CONTEXT = 0.6 * GIB


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_ranks_that_share_a_card_all_fit_with_their_contexts_even_if_each_finds_it_empty(ranks):
    total, reserved = 22 * GIB, GIB
    pool = GpuMemory(total, total - CONTEXT - reserved, reserved).spare(1 / ranks)
    assert 0.75 * total < ranks * (CONTEXT + reserved + pool) < 0.95 * total


def test_what_another_program_holds_is_not_counted_on():
    assert GpuMemory(80 * GIB, free=10 * GIB, reserved=20 * GIB).spare(1) == 6 * GIB


@pytest.mark.parametrize(
    ("free_gib", "fraction", "taken"),
    [(79, 1, False), (70, 1, False), (20, 1, True), (41, 0.5, False), (4, 0.5, True)],
)
def test_a_worker_waits_only_if_much_of_its_own_share_is_taken(free_gib, fraction, taken):
    assert GpuMemory(80 * GIB, free_gib * GIB, 0).is_taken(fraction) == taken
