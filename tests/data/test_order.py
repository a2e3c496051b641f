"""The order, and the dealing of rows to replicas and micro-batches."""

import itertools
import operator

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megaflow.batch import Batch, Ragged
from megaflow.data.order import EpochOrder
from megaflow.packing.balance import PackLimits, balance, pack
from megaflow.packing.prefixes import model_inputs, prefix_tree, sharing_keys
from tests.support.trees import episode_trees, read_tokens, tree_size

pytestmark = pytest.mark.quick

GROUPS = st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1)


def batch_of(groups, system=0):
    """Groups share only the `system` tokens, and responses share nothing."""
    rows = [
        ([1000] * system + [group] * prompt, [100 + sample] * length)
        for group, (prompt, lengths) in enumerate(groups)
        for sample, length in enumerate(lengths)
    ]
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


@given(st.integers(0, 1000), st.integers(80, 300), st.booleans(), st.booleans())
def test_packs_of_trees_keep_to_the_budget_and_keep_pairs_whole(seed, max_tokens, share, are_pairs):
    batch = episode_trees(seed)
    if are_pairs:
        batch = batch.join(is_chosen=torch.tensor([True, False] * (len(batch) // 2)))
    packs = pack(batch, PackLimits(max_tokens, share_prompts=share))
    assert all(tree_size(part, share) <= max_tokens for part in batch.split(packs))
    for parts in packs, balance(batch, 3, share):
        assert sorted(row for part in parts for row in part) == list(range(len(batch)))
        assert not are_pairs or all(row ^ 1 in part for part in parts for row in part)


def test_a_common_system_prompt_counts_once_in_the_budget():
    batch = batch_of([(4, [4, 4])] * 8, system=64)
    assert len(pack(batch, PackLimits(200))) == 1
    assert len(pack(batch, PackLimits(200, share_prompts=False))) == 8


def test_copies_of_a_long_prompts_keys_count_in_the_budget():
    """The tokens alone would fit in one micro-batch, whose attention would then copy a hundred times as many keys."""
    batch = batch_of([(900, [1] * 100)])
    parts = batch.split(pack(batch, PackLimits(1800)))
    assert len(parts) == 4 and all(sum(map(len, read_tokens(part))) <= 32 * 1800 for part in parts)


def test_a_pair_that_fills_the_budget_exactly_fits():
    batch = batch_of([(64, [8, 8])] * 2).join(is_chosen=torch.tensor([True, False] * 2))
    assert sorted(pack(batch, PackLimits(80))) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("replicas", [2, 3, 8])
def test_rows_that_all_share_a_prefix_are_dealt_evenly(replicas):
    batch = batch_of([(10, [10] * 4)] * 24, system=200)
    sizes = [tree_size(part) for part in batch.split(balance(batch, replicas))]
    assert max(sizes) <= 1.05 * min(sizes)


def test_a_sequence_over_the_budget_is_refused():
    with pytest.raises(ValueError, match="over the budget of 30"):
        pack(batch_of([(20, [11])]), PackLimits(30))


_PLACES = st.sampled_from([0, 1, 511, 512, 513, 2047, 2048, 2049, 8192, 9000])


@given(st.lists(st.tuples(_PLACES, _PLACES, st.integers(0, 2), _PLACES), min_size=1, max_size=12))
def test_long_rows_that_part_anywhere_come_in_the_order_of_their_tokens(shapes):
    rows = [[token if place == changed else 1 for place in range(length)] for length, changed, token, _ in shapes]
    prompts = [row[:cut] for row, (*_, cut) in zip(rows, shapes, strict=True)]
    responses = [[*row[len(prompt) :], 7] for row, prompt in zip(rows, prompts, strict=True)]
    batch = Batch(prompts=Ragged.of(prompts, torch.int32), responses=Ragged.of(responses, torch.int32))
    order = sorted(range(len(rows)), key=rows.__getitem__)
    shared = [0]
    for before, row in itertools.pairwise(order):
        shared.append(len(list(itertools.takewhile(bool, map(operator.eq, rows[before], rows[row])))))
    assert prefix_tree(sharing_keys(batch)) == list(zip(order, shared, strict=True))
    assert [tokens.tolist() for tokens in model_inputs(batch)] == rows


def test_the_rows_are_shuffled_once_an_epoch_and_as_older_checkpoints_expect(monkeypatch):
    expected = [row for epoch in (0, 1) for row in np.random.default_rng([7, epoch]).permutation(1000).tolist()]
    seeds = []
    generator = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: seeds.append(seed) or generator(seed))
    order = EpochOrder(rows=1000, batch_size=10, seed=7, shuffle=True)
    assert [row for _ in range(200) for row in order.draw()] == expected
    assert len(seeds) == 2


def test_each_epoch_is_a_new_order_without_repeats():
    order = EpochOrder(rows=11, batch_size=5, seed=1, shuffle=True)
    first, second = (order.draw() + order.draw() for _ in range(2))
    assert len(set(first)) == len(set(second)) == 10 and first != second and order.epoch == 1
    assert EpochOrder(11, 5, seed=1, shuffle=True, drawn=3).draw() == second[5:]
    smaller = EpochOrder(11, 2, seed=1, shuffle=True)
    smaller.restore(EpochOrder(11, 5, seed=1, shuffle=True, drawn=3).state())
    assert smaller.draw() == second[6:8]
    assert EpochOrder(11, 5, seed=2, shuffle=True).draw() != first[:5]
    assert EpochOrder(11, 5, seed=1, shuffle=False, drawn=1).draw() == [5, 6, 7, 8, 9]
