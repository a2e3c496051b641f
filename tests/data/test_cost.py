"""Ranks and micro-batches are evened by their work, with attention counted."""

import random

import pytest

from megaflow.batch import Batch, Ragged
from megaflow.models.flops import forward_flops, pair_cost
from megaflow.models.hub import Model
from megaflow.packing.balance import PackLimits, balance, pack
from tests.planning.support import SHAPES

pytestmark = pytest.mark.quick

SPEC = Model.find(str(SHAPES / "Qwen3-30B-A3B"), needs_weights=False).spec


def long_tailed(seed):
    generator = random.Random(seed)
    lengths = [min(int(1500 * generator.paretovariate(1)), 30_000) for _ in range(48)]
    return Batch(prompts=Ragged.of([[row] for row in range(48)]), responses=Ragged.of([[0] * n for n in lengths]))


def heaviest(batch, parts):
    assert sorted(row for part in parts for row in part) == list(range(len(batch)))
    flops = [forward_flops(SPEC, 1, [length], 0) for length in batch["responses"].lengths]
    return max(sum(flops[row] for row in part) for part in parts)


@pytest.mark.parametrize("seed", range(3))
def test_the_slowest_rank_and_micro_batch_get_lighter(seed):
    batch = long_tailed(seed)
    by_tokens = heaviest(batch, balance(batch, 4))
    assert heaviest(batch, balance(batch, 4, pair_cost=pair_cost(SPEC))) < 0.97 * by_tokens

    plain = pack(batch, PackLimits(100_000), at_least=4)
    evened = pack(batch, PackLimits(100_000, pair_cost=pair_cost(SPEC)), at_least=4)
    assert len(evened) == len(plain) and heaviest(batch, evened) < heaviest(batch, plain)
    for part in pack(batch, PackLimits(32_000, max_rows=12, pair_cost=pair_cost(SPEC))):
        assert len(part) <= 12 and sum(batch["responses"].lengths[row] + 1 for row in part) <= 32_000
