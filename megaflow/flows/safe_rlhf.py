"""Safe RLHF (Dai et al. 2023): PPO that keeps a mean cost under a limit, by a learned Lagrange multiplier."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from megaflow.extend import (
    CRITIC,
    FAILURE,
    INFRASTRUCTURE,
    AlgorithmConfig,
    Batch,
    Config,
    Ragged,
    Run,
    SafeRLHFConfig,
    TokenRewards,
    estimate_advantages,
    flow,
    sample,
)
from megaflow.flows import rl

COST_CRITIC = replace(CRITIC, name="cost_critic", why="the cost has values of its own")
_LEAST_LOGARITHM = -20  # a multiplier of 0 would stay there for ever


def faults(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    keys = algorithm.safe_rlhf
    if algorithm.adv_estimator != "gae":
        yield f"flow=safe_rlhf has two critics, so algorithm.adv_estimator should be gae, not {algorithm.adv_estimator}"
    if config.distillation.replaces_task:
        yield "flow=safe_rlhf weighs reward against cost, so it needs distillation.distillation_loss.use_task_rewards"
    if config.cost == Config().cost:
        yield "flow=safe_rlhf needs a cost: set cost.custom_reward_function.path, or cost.reward_model.enable"
    if bool(keys.ptx_coeff) != bool(keys.ptx_files):
        yield "algorithm.safe_rlhf.ptx_coeff and algorithm.safe_rlhf.ptx_files go together"
    if keys.lambda_init > keys.lambda_max:
        yield f"algorithm.safe_rlhf.lambda_init={keys.lambda_init} is over lambda_max={keys.lambda_max}"
    if algorithm.filter_groups.enable or algorithm.rollout_correction.is_on or algorithm.one_step_off_policy:
        yield "flow=safe_rlhf has no algorithm.filter_groups, one_step_off_policy, rollout_is or rollout_rs"
    yield from rl.faults(config)


@flow(
    lambda config: [*rl.roles(config), COST_CRITIC],
    faults=faults,
    scores=("reward", "cost"),
    examples_key="algorithm.safe_rlhf.ptx_files",
)
def safe_rlhf(run: Run) -> None:
    config = run.config
    keys = config.algorithm.safe_rlhf
    actor = run.actor
    token_rewards = TokenRewards(config.algorithm, run.state)
    multiplier = Multiplier(keys, run.state)

    for prompts in run.steps():
        trains_actor = run.step >= config.trainer.critic_warmup
        batch, scores = sample(run, prompts)
        cost_scores = run["cost"].score(batch)
        cost_values = run["cost_critic"].values(batch)
        batch = batch.join(
            actor.old_log_probs(batch) if actor.needs_old_log_probs else None,
            run.reference.log_probs(batch) if run.reference else None,
            run["critic"].values(batch),
            scores,
        )
        costs = Batch().join(cost_scores, cost_values)
        batch, mean_cost = without_unknown_costs(batch, costs)
        rewards, kl_metrics = token_rewards(batch)
        weight = multiplier.update(mean_cost) if trains_actor and math.isfinite(mean_cost) else multiplier.value
        batch, cost_batch = constrained_advantages(batch.join(rewards), costs, weight, config.algorithm)
        run.log(batch, kl_metrics, {"safe_rlhf/lambda": weight})
        run.log_scores("cost", costs)
        run.log(
            run["critic"].update(batch, run.step),
            run["cost_critic"].update(cost_batch, run.step),
            actor.update(batch, run.step, run.supervised_examples(), keys.ptx_coeff) if trains_actor else None,
            run.rollout.load_weights(actor),
        )


def without_unknown_costs(batch: Batch, costs: Batch) -> tuple[Batch, float]:
    """Leave out the responses that the cost has left out, and return the mean cost of the others."""
    is_known = torch.tensor([verdict.get(FAILURE) != INFRASTRUCTURE for verdict in costs["verdict"]])
    mask: Ragged = batch["response_mask"]
    batch = batch.join(response_mask=mask.like(mask.values & mask.spread(is_known)))
    return batch, float(costs.where(is_known).by_episode()["score"].mean())


class Multiplier:
    """The multiplier rises while the mean cost is over its limit, and falls while it is under. It lives in `state`."""

    def __init__(self, config: SafeRLHFConfig, state: dict[str, Any]) -> None:
        self._config = config
        self._state = state

    @property
    def value(self) -> float:
        return self._state.get("lambda", self._config.lambda_init)

    def update(self, mean_cost: float) -> float:
        """Take one step of gradient ascent on the multiplier's logarithm (appendix B.3)."""
        config = self._config
        recent = [*self._state.get("recent_costs", []), mean_cost][-config.cost_window :]
        logarithm = math.log(self.value) + config.lambda_lr * self.value * (fmean(recent) - config.cost_limit)
        self._state["recent_costs"] = recent
        self._state["lambda"] = math.exp(min(max(logarithm, _LEAST_LOGARITHM), math.log(config.lambda_max)))
        return self.value


def constrained_advantages(
    batch: Batch, costs: Batch, multiplier: float, config: AlgorithmConfig
) -> tuple[Batch, Batch]:
    """Return the batch with its advantages and returns, and the same rows with the cost critic's values and returns.

    `costs` has the cost's `score` and `values`.
    """
    mask: Ragged = batch["response_mask"]
    without_penalty = TokenRewards(replace(config, use_kl_in_reward=False))
    # The cost bears the KL penalty too, so that its weight in the mixture is the same for any multiplier.
    penalty = without_penalty(batch)[0]["rewards"].values - batch["rewards"].values
    layout = batch.only(*(name for name in ("response_mask", "turns") if name in batch))
    cost_per_token = without_penalty(costs.join(layout))[0]["rewards"].values + penalty
    cost_batch = batch.join(rewards=mask.like(cost_per_token), values=costs["values"])

    # GAE is linear, so the advantage of the mixture is the mixture of the advantages.
    def mixture(column: str) -> Ragged:
        return mask.like((batch[column].values - multiplier * cost_batch[column].values) / (1 + multiplier))

    mixed = estimate_advantages(batch.join(rewards=mixture("rewards"), values=mixture("values")), config)
    return (
        batch.join(advantages=mixed["advantages"], returns=estimate_advantages(batch, config)["returns"]),
        cost_batch.join(returns=estimate_advantages(cost_batch, config)["returns"]),
    )
