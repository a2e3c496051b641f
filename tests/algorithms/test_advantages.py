import pytest
import torch

from megaflow.algorithms.advantages import gae, grpo
from megaflow.algorithms.kl import TokenRewards
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig

pytestmark = pytest.mark.quick


def group_advantages(scores, masked=()):
    mask = Ragged.of([[row not in masked] for row in range(len(scores))], torch.bool)
    batch = Batch(response_mask=mask, rewards=mask.like(torch.tensor(scores)), group=torch.zeros(len(scores)))
    return grpo(batch, AlgorithmConfig())["advantages"].values.tolist()


@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_give_exactly_zero(size):
    assert group_advantages([0.35] * size) == [0] * size


def test_one_outlier_gives_no_spike():
    assert 2 < max(map(abs, group_advantages([0.95] * 7 + [0.35]))) < 3


def test_a_masked_response_is_no_part_of_its_group():
    assert group_advantages([1.0, 0.0, 100.0], masked=[2]) == [*group_advantages([1.0, 0.0]), 0]


def test_a_group_reduced_to_one_gets_zero():
    assert group_advantages([1.0, 5.0], masked=[1]) == [0, 0]


def test_gae_by_hand_ignores_values_under_the_mask():
    mask = Ragged.of([[True, False, True, False]], torch.bool)
    config = AlgorithmConfig(gamma=0.9, lam=0.5)
    batch = Batch(response_mask=mask, score=torch.tensor([1.0]), values=mask.like(torch.tensor([0.5, 100, 0.2, 100])))
    result = gae(batch.join(TokenRewards(config)(batch)[0]), config)
    last = 1 - 0.2
    first = 0.9 * 0.2 - 0.5 + 0.9 * 0.5 * last
    assert result["returns"].values.tolist() == pytest.approx([first + 0.5, 0, 1, 0])
    assert result["advantages"].values.tolist() == pytest.approx([-(0.5**0.5), 0, 0.5**0.5, 0])
