"""The actor's and the critic's losses.

A loss gets a micro-batch's rows joined with the model's outputs. It returns its share of the mini-batch's loss and
of each metric, which the engine adds up.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megaflow.algorithms.aggregation import Aggregation
from megaflow.algorithms.kl import kl_estimate
from megaflow.batch import Batch
from megaflow.config.schema.roles import ActorConfig, CriticConfig

type Shares = tuple[Tensor, dict[str, Tensor]]
type Loss = Callable[[Batch], Shares]

LOGPROB_GAP = "training/rollout_logprob_gap"


def policy_loss(batch: Batch, config: ActorConfig, aggregate: Aggregation) -> Shares:
    """PPO's clipped loss with the dual clip, less the entropy bonus, plus the KL term."""
    mask, log_probs, advantages = batch["response_mask"], batch["log_probs"].values, batch["advantages"].values
    # In a single on-policy update the old policy is this one.
    old_log_probs = batch["old_log_probs"].values if "old_log_probs" in batch else log_probs.detach()
    log_ratio = (log_probs - old_log_probs).clamp(-20, 20)
    ratio = log_ratio.exp()
    plain = -advantages * ratio
    clipped = torch.maximum(plain, -advantages * ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high))
    cap = -advantages * config.clip_ratio_c
    is_capped = (advantages < 0) & (clipped > cap)
    loss = aggregate.loss(torch.where(is_capped, cap, clipped), mask)

    entropy = batch["entropy"].values
    metrics = {
        "actor/pg_loss": loss,
        "actor/pg_clipfrac": aggregate.token_mean(clipped > plain, mask),
        "actor/pg_clipfrac_lower": aggregate.token_mean(is_capped, mask),
        "actor/ppo_kl": aggregate.token_mean(-log_ratio, mask),
        "actor/entropy": aggregate.token_mean(entropy, mask),
    }
    if "old_log_probs" not in batch and "rollout_log_probs" in batch:
        metrics[LOGPROB_GAP] = _rollout_gap(log_probs, batch, aggregate)
    if config.entropy_coeff:
        metrics["actor/entropy_loss"] = aggregate.loss(entropy, mask)
        loss = loss - config.entropy_coeff * metrics["actor/entropy_loss"]
    if config.use_kl_loss:
        kl = kl_estimate(log_probs, batch["ref_log_probs"].values, config.kl_loss_type)
        metrics["actor/kl_loss"] = aggregate.loss(kl, mask)
        loss = loss + config.kl_loss_coef * metrics["actor/kl_loss"]
    return loss, metrics | {"actor/loss": loss}


def old_policy_gap(batch: Batch) -> dict[str, float]:
    """The gap metric, where the old log-probs have a pass of their own. Without one, `policy_loss` reports it."""
    if "old_log_probs" not in batch:
        return {}
    aggregate = Aggregation.over(batch["response_mask"])
    return {LOGPROB_GAP: float(_rollout_gap(batch["old_log_probs"].values, batch, aggregate))}


def _rollout_gap(log_probs: Tensor, batch: Batch, aggregate: Aggregation) -> Tensor:
    """The mean absolute gap between the trainer's log-probs and those that the tokens were sampled with."""
    return aggregate.token_mean((log_probs - batch["rollout_log_probs"].values).abs(), batch["response_mask"])


def value_loss(batch: Batch, config: CriticConfig, aggregate: Aggregation) -> Shares:
    """Half the larger of the plain and the clipped squared errors."""
    mask, new, old = batch["response_mask"], batch["predictions"].values, batch["values"].values
    plain = (new - batch["returns"].values).square()
    clipped = (new.clamp(old - config.cliprange_value, old + config.cliprange_value) - batch["returns"].values).square()
    loss = aggregate.loss(torch.maximum(plain, clipped) / 2, mask)
    return loss, {
        "critic/vf_loss": loss,
        "critic/vf_clipfrac": aggregate.token_mean(clipped > plain, mask),
        "critic/vpred_mean": aggregate.token_mean(new, mask),
    }
