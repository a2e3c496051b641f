"""An episode's advantages and loss are those of one response that holds just its sampled tokens."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from megaflow.algorithms.advantages import ESTIMATORS, estimate_advantages
from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.kl import TokenRewards
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig
from megaflow.config.schema.megatron import AGGREGATION_MODES
from megaflow.errors import RunError
from megaflow.roles.megatron import TrainedRole

pytestmark = pytest.mark.quick

GIVEN = -1
# Each episode's group, score, and rows. A row has the turn of each token. The second episode returns to its first row.
EPISODES = [
    (0, 1.0, [[0, 0, GIVEN, 1]]),
    (0, 0.25, [[0, GIVEN, GIVEN, 2, 2], [1, 1], [3]]),
    (0, 0.0, [[0]]),
    (4, 2.0, [[0, 0], [1, GIVEN, 2]]),
    (4, -1.0, [[0, 0, 0]]),
]


def value(episode, turn, index):
    return (episode * 7 + turn * 3 + index) % 5 / 4 - 0.5


def in_rows(episodes):
    rows = [(number, group, score, turns) for number, (group, score, own) in enumerate(episodes) for turns in own]
    turns = Ragged.of([row[3] for row in rows])
    values = [[value(n, turn, row[:at].count(turn)) for at, turn in enumerate(row)] for n, _, _, row in rows]
    return Batch(
        episode=torch.tensor([100 - row[0] for row in rows]),
        group=torch.tensor([row[1] for row in rows]),
        score=torch.tensor([row[2] for row in rows]),
        greedy_score=torch.full((len(rows),), 0.3),
        turns=turns,
        response_mask=turns.like(turns.values >= 0),
        values=Ragged.of(values, torch.float32),
        old_log_probs=Ragged.of([[-abs(each) for each in row] for row in values], torch.float32),
        sum_pi_squared=turns.like(torch.ones(len(turns.values))),
        verdict=[{"score": row[2]} for row in rows],
    )


def as_single_turns(episodes):
    plain = [(group, score, [sorted(t for row in rows for t in row if t >= 0)]) for group, score, rows in episodes]
    return in_rows(plain).without("episode", "turns")


def advantages(batch, config):
    batch = batch.join(TokenRewards(config)(batch)[0])
    return batch.join(estimate_advantages(batch, config))


def by_episode_and_turn(batch, column):
    episodes = batch["turns"].spread(100 - batch["episode"]).tolist()
    tokens = zip(episodes, batch["turns"].values.tolist(), batch[column].values.tolist(), strict=True)
    return [token[2] for token in sorted(tokens, key=lambda token: token[:2]) if token[1] >= 0]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_rows_and_observations_change_no_advantage_or_return(estimator):
    config = AlgorithmConfig(adv_estimator=estimator, gamma=0.9, lam=0.8, gdpo_reward_keys=("score",))
    found = advantages(in_rows(EPISODES), config)
    expected = advantages(as_single_turns(EPISODES), config)
    for column in "rewards", "advantages", "returns":
        assert by_episode_and_turn(found, column) == pytest.approx(expected[column].values.tolist(), abs=1e-6)
        assert not found[column].values[~found["response_mask"].values].any()


def test_an_episode_of_three_rows_counts_once_in_its_baseline():
    batch = in_rows([(0, 1.0, [[0], [1], [2]]), (0, 0.0, [[0]])])
    found = advantages(batch, AlgorithmConfig(adv_estimator="grpo", norm_adv_by_std_in_grpo=False))
    assert found["advantages"].tolist() == [[0.5], [0.5], [0.5], [-0.5]]


def test_groups_that_failures_have_made_uneven_keep_their_own_baselines():
    sizes = {0: 4, 1: 3, 2: 4}
    batch = in_rows([(group, float(group), [[0], [1]]) for group, size in sizes.items() for _ in range(size)])
    assert not advantages(batch, AlgorithmConfig(adv_estimator="grpo"))["advantages"].values.any()


def test_turns_rewards_sit_on_their_turns_and_no_baseline_depends_on_an_episodes_length():
    batch = in_rows([(0, 1.0, [[0, GIVEN, 1, GIVEN, 2]]), (0, 1.0, [[0, 0]])])
    batch = batch.join(turn_rewards=Ragged.of([[0.25, 0, 0.5, 0, 0], [0, 0]], torch.float32))
    found = advantages(batch, AlgorithmConfig(adv_estimator="grpo"))
    assert found["rewards"].tolist() == [[0.25, 0, 0.5, 0, 0.25], [0, 1]] and not found["advantages"].values.any()
    returns = advantages(batch, AlgorithmConfig(adv_estimator="reinforce_plus_plus", gamma=0.5))["returns"]
    assert returns.tolist() == [[0.5625, 0, 0.625, 0, 0.25], [0.5, 1]]


@pytest.mark.parametrize("mode", AGGREGATION_MODES)
def test_an_episode_is_one_sequence_of_the_loss_though_its_rows_are_in_different_micro_batches(mode):
    def loss(rows, aggregate):
        return aggregate.loss(rows["values"].values, rows["response_mask"]), {}

    over = partial(Aggregation.over, mode=mode, scale=7)
    role = SimpleNamespace(_aggregation=lambda rows: over(rows["response_mask"]))
    rows, bound = TrainedRole._with_loss(role, in_rows(EPISODES), loss)
    plain = as_single_turns(EPISODES)
    total = sum(bound(rows.select([row]))[0] for row in range(len(rows)))
    assert float(total) == pytest.approx(float(loss(plain, over(plain["response_mask"]))[0]), abs=1e-6)


def test_under_gdpo_only_an_episode_that_was_cut_off_may_lack_a_part_of_the_reward():
    batch = in_rows(EPISODES)
    config = AlgorithmConfig(adv_estimator="gdpo", gdpo_reward_keys=("format",))
    with pytest.raises(RunError, match="gdpo_reward_keys has 'format'"):
        advantages(batch, config)
    found = advantages(batch.join(truncated=torch.ones(len(batch), dtype=torch.bool)), config)
    by_score = advantages(batch, AlgorithmConfig(adv_estimator="gdpo", gdpo_reward_keys=("score",)))
    assert found["advantages"].tolist() == by_score["advantages"].tolist()
