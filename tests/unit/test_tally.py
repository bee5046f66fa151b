from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from disagg_worker.scheduling.tally import Tally

TOKENS = st.lists(st.integers(0, 12), max_size=20)


@given(prompt=TOKENS, resumed=TOKENS, later=TOKENS, rejected=TOKENS, with_prompt=st.booleans())
def test_a_tally_counts_the_output_and_forgets_drafts(prompt, resumed, later, rejected, with_prompt):
    tally = Tally.of(prompt + resumed, len(prompt), with_prompt=with_prompt)
    tally.after(rejected)
    tally = tally.after(later)
    expected = dict.fromkeys(prompt if with_prompt else [], 0) | Counter(resumed + later)
    assert list(zip(tally.tokens, tally.counts, strict=True)) == sorted(expected.items())
    assert tally.length == len(prompt + resumed + later)
