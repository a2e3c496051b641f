"""Against the papers' formulas, written out for one sequence at a time, and against any split of the batch."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megaflow.algorithms.advantages import ESTIMATORS, estimate_advantages
from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.correction import correct, correction_faults
from megaflow.algorithms.kl import TokenRewards
from megaflow.algorithms.losses import policy_loss, value_loss, with_supervised_term
from megaflow.algorithms.supervised import bradley_terry_loss, dpo_loss, kto_loss, likelihood_loss
from megaflow.algorithms.surrogates import SURROGATES
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig, CorrectionConfig, DPOConfig, KTOConfig, SafeRLHFConfig
from megaflow.config.schema.megatron import AGGREGATION_MODES
from megaflow.config.schema.roles import ActorConfig, CriticConfig
from megaflow.flows.safe_rlhf import Multiplier, constrained_advantages
from megaflow.packing.balance import PackLimits, balance, pack

pytestmark = pytest.mark.quick

MASKS = [[1], [1, 0, 1], [1] * 6, [1, 1], [0, 1, 1, 1], [1] * 5, [1, 1, 1], [1]]
COLUMNS = "log_probs old_log_probs ref_log_probs rollout_log_probs entropy advantages predictions values returns"


def example():
    """Four pairs, of which the first two have one prompt. `log_probs` and `predictions` take gradients."""
    generator, mask = torch.Generator().manual_seed(0), Ragged.of(MASKS, torch.bool)
    columns = {n: mask.like(torch.randn(len(mask.values), generator=generator) * mask.values) for n in COLUMNS.split()}
    for name in "log_probs", "predictions":
        columns[name].values.requires_grad_()
    return Batch(
        prompts=Ragged.of([[1, 2]] * 4 + [[3]] * 2 + [[4, 5, 6]] * 2),
        responses=mask,
        response_mask=mask,
        is_chosen=torch.tensor([True, False] * 4),
        label=torch.tensor([True, True, False, True, False, False, True, True]),
        is_supervised=torch.tensor([False] * 6 + [True] * 2),
        importance_weights=mask.like(torch.rand(len(mask.values), generator=generator) + 0.5),
        **columns,
    )


def totals(batch, name):
    return [
        sum(value for value, live in zip(row, mask, strict=True) if live)
        for row, mask in zip(batch[name].rows(), MASKS, strict=True)
    ]


def sigma(x):
    return 1 / (1 + (-x).exp())


def assert_same_loss(batch, loss, expected, wrt="log_probs"):
    value = loss(batch, aggregate=Aggregation.over(batch["response_mask"]))[0]
    gradients = [
        torch.autograd.grad(scalar, batch[wrt].values)[0] * batch["response_mask"].values
        for scalar in (value, expected)
    ]
    torch.testing.assert_close((value, gradients[0]), (expected, gradients[1]), rtol=0, atol=1e-6)
    assert gradients[0].abs().max() > 1e-3


@pytest.mark.parametrize("noise", [0, 0.2])
def test_dpo(noise):
    batch = example()
    policy, reference = totals(batch, "log_probs"), totals(batch, "ref_log_probs")
    odds = [sigma(0.3 * (policy[w] - reference[w]) - 0.3 * (policy[w + 1] - reference[w + 1])) for w in (0, 2, 4, 6)]
    expected = -sum((1 - noise) * p.log() + noise * (1 - p).log() for p in odds) / 4
    assert_same_loss(batch, partial(dpo_loss, config=DPOConfig(0.3, noise)), expected)


def test_kto():
    batch, z0, expected = example(), 0.7, 0
    for policy, reference, label in zip(
        totals(batch, "log_probs"), totals(batch, "ref_log_probs"), batch["label"], strict=True
    ):
        r = policy - reference
        expected += (1.5 - 1.5 * sigma(0.3 * (r - z0)) if label else 0.8 - 0.8 * sigma(0.3 * (z0 - r))) / 8
    assert_same_loss(batch, partial(kto_loss, config=KTOConfig(0.3, 1.5, 0.8), reference_point=z0), expected)


def test_bradley_terry():
    batch = example()
    r = totals(batch, "predictions")
    expected = sum(
        -(r[w].exp() / (r[w].exp() + r[w + 1].exp())).log() + 0.1 * (r[w] + r[w + 1]) ** 2 for w in (0, 2, 4, 6)
    )
    assert_same_loss(batch, partial(bradley_terry_loss, centring=0.1), expected / 4, wrt="predictions")


def test_the_multiplier_follows_the_papers_recursion_and_resumes():
    config, state = SafeRLHFConfig(cost_limit=0.5, cost_window=2, lambda_init=2, lambda_lr=0.1, lambda_max=2.5), {}
    costs, expected = [1.0, 0.8, 3.0, -4.0, -4.0], 2.0
    for k, cost in enumerate(costs):
        window = costs[max(k - 1, 0) : k + 1]
        expected = min(math.exp(math.log(expected) + 0.1 * expected * (sum(window) / len(window) - 0.5)), 2.5)
        assert Multiplier(config, state).update(cost) == pytest.approx(expected)
        assert (expected == 2.5) == (k == 2)


def test_constrained_advantages_by_hand():
    mask, config = Ragged.of([[1, 1], [1]], torch.bool), AlgorithmConfig(use_kl_in_reward=True)

    def floats(rows):
        return Ragged.of(rows, torch.float32)

    # The KL penalty is 0.1 on each token.
    batch = Batch(
        response_mask=mask,
        score=torch.tensor([1.0, 2.0]),
        rewards=floats([[-0.1, 0.9], [1.9]]),
        values=floats([[0.5, 0], [1]]),
    )
    costs = Batch(score=torch.tensor([4.0, 0.0]), values=floats([[1, 2], [0]]))
    for_actor, for_cost = constrained_advantages(batch, costs, 3.0, config)
    assert for_actor["returns"].values.tolist() == pytest.approx([0.8, 0.9, 1.9])
    assert for_cost["returns"].values.tolist() == pytest.approx([4.2, 4.1, 0.1])
    assert for_cost["values"].values.tolist() == [1, 2, 0]
    mixed = (torch.tensor([0.3, 0.9, 0.9]) - 3 * torch.tensor([3.2, 2.1, 0.1])) / 4
    torch.testing.assert_close(for_actor["advantages"].values, (mixed - mixed.mean()) / mixed.std())


def test_in_bypass_mode_the_sampler_is_the_old_policy_even_beside_old_log_probs():
    batch = example()
    loss = partial(policy_loss, config=ActorConfig(), aggregate=Aggregation.over(batch["response_mask"]))
    expected = loss(batch.join(old_log_probs=batch["rollout_log_probs"]))[0]
    assert loss(batch, sampler_is_old_policy=True)[0] == expected != loss(batch)[0]


def _with_examples(batch, aggregate):
    own = partial(policy_loss, config=ActorConfig(), aggregate=aggregate)
    return with_supervised_term(batch, own, 0.4, aggregate)


ACTOR = ActorConfig(entropy_coeff=0.1, use_kl_loss=True)
LOSSES = {name: partial(policy_loss, config=ACTOR, surrogate=loss) for name, loss in SURROGATES.items()} | dict(
    value=partial(value_loss, config=CriticConfig()),
    sft=likelihood_loss,
    dpo=partial(dpo_loss, config=DPOConfig()),
    kto=partial(kto_loss, config=KTOConfig(), reference_point=0.2),
    reward_model=bradley_terry_loss,
    ptx=_with_examples,
)


@pytest.mark.parametrize("name", LOSSES)
@settings(max_examples=12)
@given(
    ranks=st.integers(1, 5),
    limits=st.builds(PackLimits, st.integers(15, 40), st.none() | st.integers(2, 5), st.booleans()),
    mode=st.sampled_from(AGGREGATION_MODES),
)
def test_no_split_changes_a_gradient_or_a_metric(name, ranks, limits, mode):
    batch = example()
    loss = partial(LOSSES[name], aggregate=Aggregation.over(batch["response_mask"], mode))
    weights = batch["predictions" if name in ("value", "reward_model") else "log_probs"].values
    whole = loss(batch)
    parts = [loss(part) for own in batch.split(balance(batch, ranks)) for part in own.split(pack(own, limits))]
    gradients = [torch.autograd.grad(value, weights)[0] for value in (sum(part[0] for part in parts), whole[0])]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close({metric: sum(part[1][metric] for part in parts) for metric in whole[1]}, whole[1])


@pytest.mark.parametrize("name", ["grpo", "rloo", "opo", "grpo_passk"])
def test_a_group_of_one_or_of_equals_gets_no_advantage(name):
    mask = Ragged.of([[1, 1], [0], [1], [1, 1, 1], [1], [1]], torch.bool)
    batch = Batch(
        response_mask=mask, score=torch.tensor([5, 9, 0.35, 0.35, 1, 0]), group=torch.tensor([0, 0, 1, 1, 2, 2])
    )
    config = AlgorithmConfig(name)
    advantages = estimate_advantages(batch.join(TokenRewards(config)(batch)[0]), config)["advantages"].sum()
    assert advantages[:4].tolist() == [0] * 4 and advantages[4] > 0 and name in ESTIMATORS


@pytest.mark.parametrize(
    ("keys", "weights", "kept"),
    [
        (dict(rollout_is="token"), [2, 0.25, 1.5, 0, 1.2], None),
        (dict(rollout_is="token", rollout_is_threshold="0.5_2.0"), [0, 0, 1.5, 0, 1.2], None),
        (dict(rollout_is="sequence", rollout_is_threshold="1.6"), [0.75, 0.75, 1.6, 0, 1.6], None),
        (dict(rollout_is="sequence", rollout_is_threshold="0.8_2.0"), [0, 0, 1.8, 0, 1.8], None),
        (
            dict(rollout_is="sequence", rollout_is_batch_normalize=True),
            [w / 1.275 for w in (0.75, 0.75, 1.8, 0, 1.8)],
            None,
        ),
        (dict(rollout_rs="token_k1", rollout_rs_threshold="0.7_5.0"), None, [0, 1, 0, 0, 1]),
        (dict(rollout_rs="seq_sum_k1", rollout_rs_threshold="1.5"), None, [1, 1, 0, 0, 0]),
        (dict(rollout_rs="seq_mean_k3", rollout_rs_threshold="0.1"), None, [0, 0, 1, 0, 1]),
        (dict(rollout_rs="seq_max_k2", rollout_rs_threshold="0.9"), None, [0, 0, 1, 0, 1]),
    ],
)
def test_rollout_correction_by_hand(keys, weights, kept):
    mask = Ragged.of([[1, 1], [1, 0, 1]], torch.bool)
    ratios = torch.tensor([3, 0.25, 1.5, 100, 1.2])
    batch = Batch(
        response_mask=mask,
        old_log_probs=mask.like(ratios.log() - 7),
        rollout_log_probs=mask.like(torch.full((5,), -7.0)),
    )
    assert not list(correction_faults(CorrectionConfig(**keys)))
    corrected, _ = correct(batch, CorrectionConfig(**keys))
    if weights:
        assert corrected["importance_weights"].values.tolist() == pytest.approx(weights, abs=1e-5)
    else:
        assert corrected["response_mask"].values.tolist() == [bool(is_kept) for is_kept in kept]


@pytest.mark.parametrize("threshold", ["0.52", "2_0.5", "high", "nan", "0_2"])
def test_a_bad_threshold_is_refused(threshold):
    assert "rollout_is_threshold" in next(correction_faults(CorrectionConfig("token", threshold)))
