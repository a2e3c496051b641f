"""Losses on given responses: likelihood, and preferences between them.

In a batch of pairs, each chosen row is followed by its rejected one.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from megaflow.algorithms.aggregation import Aggregation, Shares
from megaflow.batch import Batch
from megaflow.config.schema.algorithm import DPOConfig, KTOConfig


def likelihood_loss(batch: Batch, aggregate: Aggregation) -> Shares:
    loss = aggregate.loss(-batch["log_probs"].values, batch["response_mask"])
    return loss, {"loss": loss}


def bradley_terry_loss(batch: Batch, aggregate: Aggregation, centring: float = 0.0) -> Shares:
    """`centring` weighs the square of a pair's sum, which settles the offset that the ranking leaves open."""
    chosen, rejected = batch["predictions"].sum().view(-1, 2).unbind(1)
    losses = -logsigmoid(chosen - rejected) + centring * (chosen + rejected).square()
    return _over_pairs(losses, chosen, rejected, aggregate)


def dpo_loss(batch: Batch, aggregate: Aggregation, config: DPOConfig) -> Shares:
    """Rafailov et al. 2023, equation 7."""
    chosen, rejected = (config.beta * log_ratios(batch)).view(-1, 2).unbind(1)
    margin = chosen - rejected
    noise = config.label_smoothing
    return _over_pairs(-(1 - noise) * logsigmoid(margin) - noise * logsigmoid(-margin), chosen, rejected, aggregate)


def kto_loss(batch: Batch, aggregate: Aggregation, config: KTOConfig, reference_point: float) -> Shares:
    """Ethayarajh et al. 2024, equation 8. The reference point is a constant, estimated over the whole batch."""
    is_desirable = batch["label"]
    reward = config.beta * log_ratios(batch)
    gain = torch.where(is_desirable, 1, -1) * (reward - config.beta * reference_point)
    losses = torch.where(is_desirable, config.desirable_weight, config.undesirable_weight) * torch.sigmoid(-gain)
    per_row = {"loss": losses, "accuracy": gain > 0, "kl": torch.full_like(losses, reference_point)}
    shares = {name: values.sum() / aggregate.sequences for name, values in per_row.items()}
    return shares["loss"], shares


def log_ratios(batch: Batch) -> Tensor:
    """Return each response's log-prob, less the reference's."""
    mask = batch["response_mask"]
    return mask.like(torch.where(mask.values, batch["log_probs"].values - batch["ref_log_probs"].values, 0)).sum()


def _over_pairs(losses: Tensor, chosen: Tensor, rejected: Tensor, aggregate: Aggregation) -> Shares:
    per_pair = {
        "loss": losses,
        "accuracy": chosen > rejected,
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "margin": chosen - rejected,
    }
    shares = {name: values.sum() / (aggregate.sequences / 2) for name, values in per_pair.items()}
    return shares["loss"], shares
