"""Advantage estimators, by `algorithm.adv_estimator`.

Each reads the per-token `rewards`, and gives a batch of `advantages`, with `returns` where those differ.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from megaflow.algorithms.correction import correct
from megaflow.algorithms.episodes import SampledTokens
from megaflow.algorithms.failures import FAILURE, score_below
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig
from megaflow.errors import RunError
from megaflow.user_code import choose

type Estimator = Callable[[Batch, AlgorithmConfig], Batch]


class Groups:
    """Each result has, for every row, the value of its group. Fully masked responses are no part of a group."""

    def __init__(self, batch: Batch) -> None:
        self._index = batch["group"].unique(return_inverse=True)[1]
        self._is_counted = batch["response_mask"].sum() > 0
        self.scores: Tensor = batch["rewards"].sum().double()  # in double, equal scores have exactly their own mean
        self.size = self.sum(torch.ones_like(self.scores))
        self.centred = self.scores - self.sum(self.scores) / self.size.clamp(min=1)
        self.deviation = (self.sum(self.centred.square()) / (self.size - 1).clamp(min=1)).sqrt()

    def sum(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, self._index, values * self._is_counted)[self._index]

    def max(self, values: Tensor) -> Tensor:
        counted = torch.where(self._is_counted, values, -torch.inf)
        return torch.full_like(values, -torch.inf).scatter_reduce(0, self._index, counted, "amax")[self._index]


def grpo(batch: Batch, config: AlgorithmConfig) -> Batch:
    groups = Groups(batch)
    return _on_tokens(batch, groups.centred / _deviation(groups, config))


def grpo_passk(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Give only a group's best response an advantage, which is its lead over the second (Tang et al. 2025)."""
    groups = Groups(batch)
    best = groups.max(groups.scores)
    is_best = groups.scores == best
    second = groups.max(torch.where(is_best, -torch.inf, groups.scores))
    leads_alone = is_best & (groups.sum(is_best.double()) == 1) & (groups.size > 1)
    return _on_tokens(batch, torch.where(leads_alone, best - second, 0) / _deviation(groups, config))


def rloo(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Compare each response with the mean of its group's other responses."""
    groups = Groups(batch)
    return _on_tokens(batch, groups.centred * groups.size / (groups.size - 1).clamp(min=1))


def opo(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Compare each response with its group's mean, weighted by length."""
    groups = Groups(batch)
    lengths = batch["response_mask"].sum().double()
    return _on_tokens(batch, groups.centred - groups.sum(groups.centred * lengths) / groups.sum(lengths).clamp(min=1))


def gpg(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Compare each response with its group's mean, and scale up by the share of responses that score 0."""
    groups = Groups(batch)
    is_counted = batch["response_mask"].sum() > 0
    scale = int(is_counted.sum()) / max(int(groups.scores[is_counted].count_nonzero()), 1)
    return _on_tokens(batch, groups.centred * scale)


def gdpo(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Normalise each part of the reward within its group, as GRPO does, and whiten their weighted sum."""
    mask: Ragged = batch["response_mask"]
    names = config.gdpo_reward_keys or ()
    total = torch.zeros(len(batch), dtype=torch.float64)
    for name, weight in zip(names, config.gdpo_reward_weights or [1.0] * len(names), strict=True):
        groups = Groups(batch.join(rewards=Ragged(_reward_part(batch, name, weight), [1] * len(batch))))
        total += weight * groups.centred / _deviation(groups, config)
    return Batch(advantages=whitened(mask.spread(total), mask))


def optimal_token_baseline(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Compare each token's return with the group's at that position, weighted by their gradients' sizes so far."""
    mask: Ragged = batch["response_mask"]
    returns = lambda_returns(batch["rewards"], None, mask, 1, 1)
    # This is the squared norm of a log-prob's gradient with respect to the logits.
    sizes = (1 - 2 * batch["old_log_probs"].values.double().exp() + batch["sum_pi_squared"].values).clamp(min=0)
    corrected, _ = correct(batch, config.rollout_correction)
    if corrected and config.rollout_correction.rollout_is:
        sizes = sizes * corrected["importance_weights"].values.square()

    trained = Ragged(returns[mask.values], mask.sum().long().tolist())
    group = batch["group"].unique(return_inverse=True)[1]

    def over_group(by_position: Tensor) -> Tensor:
        return torch.zeros_like(by_position).index_add(0, group, by_position)[group]

    is_live = trained.like(torch.ones_like(trained.values)).padded()
    weights = trained.like(sizes[mask.values]).padded().cumsum(1) * is_live
    baselines = over_group(weights * trained.padded()) / (over_group(weights) + 1e-8)
    baselines = baselines * (over_group(is_live) > 1)  # a response that goes on alone would be its own baseline
    advantages = torch.zeros_like(returns).masked_scatter(
        mask.values, trained.values - trained.unpadded(baselines).values
    )
    return Batch(advantages=mask.like(advantages.float()), returns=mask.like(returns.float()))


def reinforce_plus_plus_baseline(batch: Batch, config: AlgorithmConfig) -> Batch:
    mask: Ragged = batch["response_mask"]
    return Batch(advantages=whitened(mask.spread(Groups(batch).centred), mask))


def reinforce_plus_plus(batch: Batch, config: AlgorithmConfig) -> Batch:
    mask: Ragged = batch["response_mask"]
    returns = lambda_returns(batch["rewards"], None, mask, config.gamma, 1)
    return Batch(advantages=whitened(returns, mask), returns=mask.like(returns.float()))


def remax(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Compare each response with the `greedy_score` of the same prompt."""
    mask: Ragged = batch["response_mask"]
    returns = lambda_returns(batch["rewards"], None, mask, 1, 1).float()
    advantages = (returns - mask.spread(batch["greedy_score"])) * mask.values
    return Batch(advantages=mask.like(advantages), returns=mask.like(returns))


def gae(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Generalised advantage estimation over the unmasked tokens, whitened over the batch."""
    mask: Ragged = batch["response_mask"]
    returns = lambda_returns(batch["rewards"], batch["values"], mask, config.gamma, config.lam)
    return Batch(advantages=whitened(returns - batch["values"].values, mask), returns=mask.like(returns.float()))


ESTIMATORS: dict[str, Estimator] = {
    estimator.__name__: estimator
    for estimator in (
        gae,
        grpo,
        rloo,
        opo,
        grpo_passk,
        gpg,
        gdpo,
        optimal_token_baseline,
        reinforce_plus_plus,
        reinforce_plus_plus_baseline,
        remax,
    )
}
TOKEN_BASELINE = optimal_token_baseline.__name__
COMPARE_WITHIN_GROUPS = (
    "grpo",
    "rloo",
    "opo",
    "grpo_passk",
    "gpg",
    "gdpo",
    TOKEN_BASELINE,
    "reinforce_plus_plus_baseline",
)


def estimator_of(config: AlgorithmConfig) -> Estimator:
    return choose("algorithm.adv_estimator", config.adv_estimator, ESTIMATORS)


def estimate_advantages(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Run the config's estimator. It gets an episode as one response, which is all that the episode sampled."""
    if batch.has_agents:
        episodes = SampledTokens(batch)
        estimate = episodes.in_rows(estimator_of(config)(episodes.as_responses(), config))
    else:
        estimate = estimator_of(config)(batch, config)
    return Batch(returns=estimate["advantages"]).join(estimate)


def lambda_returns(rewards: Ragged, values: Ragged | None, mask: Ragged, gamma: float, lam: float) -> Tensor:
    """Return each token's lambda-return, in double. Masked tokens are skipped, and get 0."""
    live = mask.padded()
    reward = rewards.padded().double()
    value = torch.zeros_like(reward) if values is None else values.padded().double()
    advantages = torch.zeros_like(reward)
    next_value = running = reward.new_zeros(len(mask))
    for t in reversed(range(reward.shape[1])):
        delta = reward[:, t] + gamma * next_value - value[:, t]
        running = torch.where(live[:, t], delta + gamma * lam * running, running)
        next_value = torch.where(live[:, t], value[:, t], next_value)
        advantages[:, t] = running
    return mask.unpadded(torch.where(live, advantages + value, 0)).values


def whitened(values: Tensor, mask: Ragged) -> Ragged:
    live = values[mask.values]
    if len(live) < 2:
        return mask.like(torch.zeros(len(values)))
    return mask.like(torch.where(mask.values, (values - live.mean()) * (live.var() + 1e-8).rsqrt(), 0).float())


def _reward_part(batch: Batch, name: str, weight: float) -> Tensor:
    """Return one of the values that the reward reports.

    A failure gets a value worse than all others, and so does an episode that was cut off before it got this one.
    """
    sign = math.copysign(1, weight)
    values: list[float | None] = []
    for verdict, is_cut_off in zip(batch["verdict"], batch.listed("truncated", False), strict=True):
        value = verdict.get(name)
        if FAILURE in verdict or (value is None and is_cut_off):
            values.append(None)
        elif isinstance(value, int | float) and math.isfinite(value):
            values.append(value)
        else:
            raise RunError(
                f"algorithm.gdpo_reward_keys has {name!r}, so the reward should give every response a number of that "
                f"name, but it gave {verdict!r:.200}"
            )
    given = [sign * value for value in values if value is not None]
    if not given:  # what they had earned is all that tells them apart
        return sign * torch.tensor([verdict["score"] for verdict in batch["verdict"]], dtype=torch.float64)
    worst = sign * score_below(given)
    return torch.tensor([worst if value is None else value for value in values], dtype=torch.float64)


def _deviation(groups: Groups, config: AlgorithmConfig) -> Tensor | float:
    return groups.deviation + 1e-6 if config.norm_adv_by_std_in_grpo else 1.0


def _on_tokens(batch: Batch, per_row: Tensor) -> Batch:
    mask: Ragged = batch["response_mask"]
    advantages = mask.spread(per_row.float())
    advantages.numpy()[~mask.values.numpy()] = 0  # a product would make two more arrays of this size
    return Batch(advantages=mask.like(advantages))
