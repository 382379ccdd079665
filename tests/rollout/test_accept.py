from itertools import takewhile

import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rollout.speculation.step import count_accepted

TOKENS = st.lists(st.integers(0, 1), min_size=5, max_size=5)


@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=8), st.integers(1, 4))
def test_nothing_after_a_wrong_draft_counts_but_the_token_that_replaces_it(rows, num_drafts):
    drafts, drawn = (torch.tensor(side) for side in zip(*rows, strict=True))
    right = [list(takewhile(lambda pair: pair[0] == pair[1], zip(*row, strict=True)))[:num_drafts] for row in rows]
    assert count_accepted(drafts[:, :num_drafts], drawn[:, : num_drafts + 1]).tolist() == [len(r) + 1 for r in right]
