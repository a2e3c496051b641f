"""The losses of `Trainer.forward_backward`. Each is a plain sum over tokens, so any scale is the caller's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.algorithms.aggregation import Shares
from megaflow.batch import Batch

_CLIP_RATIO = 0.2


class TokenLoss(NamedTuple):
    """A token's loss is its coefficient, negated, times a function of its log-prob."""

    coefficient: str  # the name under which a row has those. A token whose coefficient is 0 is not trained
    needs_old_log_probs: bool
    objective: Callable[[Batch], Tensor]  # for each token

    def __call__(self, rows: Batch) -> Shares:
        loss = -torch.where(rows["response_mask"].values, self.objective(rows), 0).sum()
        return loss, {"loss": loss}


def _weighted_log_probs(rows: Batch) -> Tensor:
    return rows["coefficients"].values * rows["log_probs"].values


def _weighted_ratios(rows: Batch) -> Tensor:
    return rows["coefficients"].values * _ratios(rows)


def _clipped_ratios(rows: Batch) -> Tensor:
    advantages = rows["coefficients"].values
    ratios = _ratios(rows)
    return torch.minimum(advantages * ratios, advantages * ratios.clamp(1 - _CLIP_RATIO, 1 + _CLIP_RATIO))


def _ratios(rows: Batch) -> Tensor:
    log_ratios = rows["log_probs"].values - rows["old_log_probs"].values
    return torch.where(rows["response_mask"].values, log_ratios, 0).exp()


TOKEN_LOSSES = {
    "cross_entropy": TokenLoss("weights", False, _weighted_log_probs),
    "importance_sampling": TokenLoss("advantages", True, _weighted_ratios),
    "ppo": TokenLoss("advantages", True, _clipped_ratios),
}
