"""The sampler, and the dealing of rows to replicas and micro-batches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megaflow.batch import Batch, Ragged
from megaflow.data.balance import PackLimits, balance, pack
from megaflow.data.sampler import Sampler

GROUPS = st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1)


def batch_of(groups):
    rows = [([index] * prompt, [0] * length) for index, (prompt, lengths) in enumerate(groups) for length in lengths]
    return Batch(prompts=Ragged.of([row[0] for row in rows]), responses=Ragged.of([row[1] for row in rows]))


def tokens(batch, rows, share=True):
    prompts = [tuple(prompt) for prompt in batch.select(rows)["prompts"].tolist()]
    return sum(map(len, set(prompts) if share else prompts)) + sum(batch["responses"].lengths[row] for row in rows)


@given(GROUPS, st.integers(40, 200), st.none() | st.integers(1, 5), st.booleans())
def test_packs_hold_each_row_once_within_the_limits(groups, max_tokens, max_rows, share):
    batch = batch_of(groups)
    parts = pack(batch, PackLimits(max_tokens, max_rows, share))
    assert sorted(row for part in parts for row in part) == list(range(len(batch)))
    assert all(0 < len(part) <= (max_rows or len(batch)) and tokens(batch, part, share) <= max_tokens for part in parts)


@given(GROUPS, st.integers(1, 6))
def test_replicas_get_each_row_once(groups, replicas):
    batch = batch_of(groups)
    parts = balance(batch, replicas)
    assert len(parts) == replicas and sorted(row for part in parts for row in part) == list(range(len(batch)))


def test_groups_stay_whole_unless_that_leaves_replicas_idle():
    batch = batch_of([(50, [5] * 4), (10, [5] * 4), (10, [5] * 4), (10, [1] * 4)])
    assert balance(batch, 2) == [[0, 1, 2, 3], list(range(4, 16))]
    assert sorted(map(len, balance(batch_of([(2, [30] * 8)]), 4))) == [2, 2, 2, 2]


def test_a_sequence_over_the_budget_is_refused():
    with pytest.raises(ValueError, match="over the budget of 30"):
        pack(batch_of([(20, [11])]), PackLimits(30))


def test_each_epoch_is_a_new_order_without_repeats():
    sampler = Sampler(rows=11, batch_size=5, seed=1, shuffle=True)
    first, second = (sampler.draw() + sampler.draw() for _ in range(2))
    assert len(set(first)) == len(set(second)) == 10 and first != second and sampler.epoch == 1
    assert Sampler(11, 5, seed=1, shuffle=True, drawn=3).draw() == second[5:]
    smaller = Sampler(11, 2, seed=1, shuffle=True)
    smaller.restore(Sampler(11, 5, seed=1, shuffle=True, drawn=3).state())
    assert smaller.draw() == second[6:8]
    assert Sampler(11, 5, seed=2, shuffle=True).draw() != first[:5]
    assert Sampler(11, 5, seed=1, shuffle=False, drawn=1).draw() == [5, 6, 7, 8, 9]
