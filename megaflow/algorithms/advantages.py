"""Advantage estimators, by `algorithm.adv_estimator`. Each reads the per-token `rewards` and adds two columns."""

from collections.abc import Callable

import torch
from torch import Tensor

from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import AlgorithmConfig


def grpo(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Each response's reward against the others of its group. Fully masked responses are no part of a group."""
    mask: Ragged = batch["response_mask"]
    scores = batch["rewards"].sum().double()  # in double, equal scores have exactly their own mean
    counted = (mask.sum() > 0).double()
    group = batch["group"].unique(return_inverse=True)[1]

    def group_sum(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, group, values * counted)[group]

    size = group_sum(counted)
    centred = scores - group_sum(scores) / size.clamp(min=1)
    if config.norm_adv_by_std_in_grpo:
        centred = centred / ((group_sum(centred.square()) / (size - 1).clamp(min=1)).sqrt() + 1e-6)
    advantages = mask.like(mask.spread(centred.float()) * mask.values)
    return Batch(advantages=advantages, returns=advantages)


def gae(batch: Batch, config: AlgorithmConfig) -> Batch:
    """Generalised advantage estimation over the unmasked tokens, whitened over the batch."""
    mask: Ragged = batch["response_mask"]
    live, rewards, values = mask.padded(), batch["rewards"].padded().double(), batch["values"].padded().double()
    advantages = torch.zeros_like(rewards)
    next_value = running = rewards.new_zeros(len(batch))
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + config.gamma * next_value - values[:, t]
        running = torch.where(live[:, t], delta + config.gamma * config.lam * running, running)
        next_value = torch.where(live[:, t], values[:, t], next_value)
        advantages[:, t] = running
    returns = torch.where(live, advantages + values, 0)
    whitened = torch.zeros_like(advantages)
    if live.sum() > 1:
        whitened[live] = (advantages[live] - advantages[live].mean()) * (advantages[live].var() + 1e-8).rsqrt()
    return Batch(advantages=mask.unpadded(whitened.float()), returns=mask.unpadded(returns.float()))


ESTIMATORS: dict[str, Callable[[Batch, AlgorithmConfig], Batch]] = {"gae": gae, "grpo": grpo}


def estimate_advantages(batch: Batch, config: AlgorithmConfig) -> Batch:
    return ESTIMATORS[config.adv_estimator](batch, config)
