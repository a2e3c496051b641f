"""The gap between the trainer's log-probs and those that the tokens were sampled with."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from megaflow.algorithms.aggregation import Aggregation
from megaflow.batch import Batch, Ragged

LOGPROB_GAP = "training/rollout_logprob_gap"
COMPARED_RESPONSES = "training/rollout_logprob_responses"
OUTLYING_RESPONSES = "training/rollout_logprob_outliers"
GAP_METRICS = LOGPROB_GAP, COMPARED_RESPONSES, OUTLYING_RESPONSES

# In multiples of the limit on the mean.
_AT_THE_FIRST_TOKEN = 2
_AT_ANY_TOKEN = 4
# Rounding's largest gap grows with a response's length, but so do its next largest. A fault's stands alone.
_LARGEST_GAPS = 4
_TIMES_THE_LEAST_OF_THEM = 4
_FEWEST_OUTLIERS = 4


def gap_shares(log_probs: Tensor, batch: Batch, aggregate: Aggregation, limit: float | None) -> dict[str, Tensor]:
    """Return these rows' shares of the mean gap, of the responses compared, and of those with an outlier."""
    mask: Ragged = batch["response_mask"]
    gaps = (log_probs.detach() - batch["rollout_log_probs"].values).abs()
    has_outlier = _has_outlier(gaps.where(mask.values, 0), mask, limit or math.inf)
    return {
        LOGPROB_GAP: aggregate.token_mean(gaps, mask),
        COMPARED_RESPONSES: (mask.sum() > 0).sum().float(),
        OUTLYING_RESPONSES: has_outlier.sum().float(),
    }


def old_policy_gap(batch: Batch, limit: float | None) -> dict[str, float]:
    """Return the gap's metrics for rows whose `old_log_probs` and `rollout_log_probs` are of the same weights."""
    shares = gap_shares(batch["old_log_probs"].values, batch, Aggregation.over(batch["response_mask"]), limit)
    return {name: float(share) for name, share in shares.items()}


def has_too_many_outliers(metrics: Mapping[str, float]) -> bool:
    """Say whether more than half of the responses have an outlying token, by more than chance would explain."""
    outliers = metrics.get(OUTLYING_RESPONSES, 0)
    responses = metrics.get(COMPARED_RESPONSES, 0)
    return outliers >= _FEWEST_OUTLIERS and outliers > (responses + math.sqrt(responses)) / 2


def _has_outlier(gaps: Tensor, mask: Ragged, limit: float) -> Tensor:
    """Say of each row whether its first token's gap is large, or another's is large and far above the rest."""
    rows = len(mask)
    row_of_token = mask.spread(torch.arange(rows, device=mask.values.device))

    def largest_by_row(values: Tensor) -> Tensor:
        return values.new_zeros(rows).scatter_reduce(0, row_of_token, values, "amax")

    tokens_to_go = torch.arange(len(row_of_token), 0, -1, device=row_of_token.device) * mask.values
    is_first = tokens_to_go == largest_by_row(tokens_to_go)[row_of_token]
    at_first = largest_by_row(gaps * is_first)

    remaining = gaps
    largest = least = largest_by_row(remaining)
    for _ in range(_LARGEST_GAPS - 1):
        remaining = remaining * (remaining < least[row_of_token])
        least = largest_by_row(remaining)
    stands_alone = (largest > _AT_ANY_TOKEN * limit) & (largest > _TIMES_THE_LEAST_OF_THEM * least)
    return (at_first > _AT_THE_FIRST_TOKEN * limit) | stands_alone
