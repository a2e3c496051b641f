"""Rollout correction: weights and masks for the gap between the policy that sampled and the one that is trained."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megaflow.algorithms.aggregation import Aggregation, Shares
from megaflow.algorithms.surrogates import sequence_mean
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import REINFORCE, CorrectionConfig

_KEY = "algorithm.rollout_correction"


def correct(batch: Batch, config: CorrectionConfig) -> tuple[Batch | None, dict[str, float]]:
    """Return `importance_weights`, and a `response_mask` without the rejected tokens, by the old policy's pass."""
    if not config.needs_old_policy:
        return None, {}
    mask: Ragged = batch["response_mask"]
    columns, per_token = _corrections(batch, batch["old_log_probs"].values, config)
    metrics = {name: float(values[mask.values].float().mean()) for name, values in per_token.items()}
    if config.rollout_is_batch_normalize:
        weights: Ragged = columns["importance_weights"]
        of_sequences = float((weights.sum() / mask.sum()).nanmean())
        mean = metrics["rollout_corr/rollout_is_mean"] if config.rollout_is == "token" else of_sequences
        columns = columns.join(importance_weights=mask.like(weights.values / max(mean, 1e-8)))
    return columns, metrics


def with_current_correction(
    batch: Batch, aggregate: Aggregation, loss: Callable[..., Shares], config: CorrectionConfig, takes_weights: bool
) -> Shares:
    """Compute a loss in bypass mode, where the weights that are being trained are compared with the sampler.

    Only a loss that has no ratio of its own `takes_weights`. The mini-batch's counts keep the rejected tokens.
    """
    columns, per_token = _corrections(batch, batch["log_probs"].values.detach(), config)
    corrected = batch.join(columns)
    value, metrics = loss(corrected if takes_weights else corrected.without("importance_weights"), aggregate=aggregate)
    means = {name: aggregate.token_mean(values, batch["response_mask"]) for name, values in per_token.items()}
    return value, metrics | means


def correction_faults(config: CorrectionConfig) -> Iterator[str]:
    if bool(config.rollout_rs) != bool(config.rollout_rs_threshold):
        yield f"{_KEY}.rollout_rs and {_KEY}.rollout_rs_threshold go together"
    if config.rollout_is_batch_normalize and not config.rollout_is:
        yield f"{_KEY}.rollout_is_batch_normalize needs {_KEY}.rollout_is"
    if config.rollout_is_batch_normalize and config.bypass_mode:
        yield f"{_KEY}.bypass_mode cannot go with rollout_is_batch_normalize, since it weighs a micro-batch at a time"
    if config.loss_type == REINFORCE and not config.bypass_mode:
        yield f"{_KEY}.loss_type={REINFORCE} needs bypass_mode; otherwise, set actor.policy_loss.loss_mode=gpg"
    yield from _threshold_faults("rollout_is_threshold", config.rollout_is_threshold, is_ratio=True)
    if not (config.rollout_rs and config.rollout_rs_threshold):
        return
    if config.rollout_rs_threshold.count(",") not in (0, config.rollout_rs.count(",")):
        yield f"{_KEY}.rollout_rs_threshold should have one threshold, or one for each rule of {config.rollout_rs}"
        return
    for rule, threshold in _rejection_rules(config):
        yield from _threshold_faults("rollout_rs_threshold", threshold, is_ratio=rule.endswith("k1"))


def _corrections(batch: Batch, log_probs: Tensor, config: CorrectionConfig) -> tuple[Batch, dict[str, Tensor]]:
    """Compare some log-probs with the sampler's. Return the new columns, and each token's part in each metric."""
    mask: Ragged = batch["response_mask"]
    log_ratio = torch.where(mask.values, log_probs - batch["rollout_log_probs"].values, 0)
    columns = {}
    per_token = {"kl": -log_ratio, "k3_kl": log_ratio.exp() - log_ratio - 1}
    if config.rollout_is:
        lower, upper = _bounds(config.rollout_is_threshold)
        level = log_ratio if config.rollout_is == "token" else mask.spread(mask.like(log_ratio).sum())
        ratio = level.clamp(-20, 20).exp()
        weights = ratio.clamp(max=upper) if lower is None else ratio * ((lower <= ratio) & (ratio <= upper))
        per_token |= {"rollout_is_mean": weights, "rollout_is_ratio_fraction_high": ratio > upper}
        columns["importance_weights"] = mask.like(weights * mask.values)
    if config.rollout_rs:
        is_kept = mask.values
        for rule, threshold in _rejection_rules(config):
            is_kept = is_kept & _is_accepted(log_ratio.clamp(-20, 20), mask, rule, threshold)
        per_token["rollout_rs_masked_fraction"] = ~is_kept
        columns["response_mask"] = mask.like(is_kept)
    return Batch(**columns), {f"rollout_corr/{name}": values for name, values in per_token.items()}


def _rejection_rules(config: CorrectionConfig) -> Iterator[tuple[str, str]]:
    """Yield each rule with its threshold. A single threshold is that of every rule."""
    assert config.rollout_rs and config.rollout_rs_threshold
    for rule, threshold in zip(config.rollout_rs.split(","), itertools.cycle(config.rollout_rs_threshold.split(","))):
        yield rule.strip(), threshold.strip()


def _is_accepted(log_ratio: Tensor, mask: Ragged, rule: str, threshold: str) -> Tensor:
    level, _, estimator = rule.rpartition("_")
    divergence = {"k1": -log_ratio, "k2": log_ratio.square() / 2, "k3": log_ratio.exp() - log_ratio - 1}[estimator]
    match level:
        case "seq_sum":
            divergence = mask.spread(mask.like(divergence).sum())
        case "seq_mean":
            divergence = sequence_mean(divergence, mask)
        case "seq_max":
            row_of_token = mask.spread(torch.arange(len(mask), device=divergence.device))
            divergence = mask.spread(
                divergence.new_zeros(len(mask)).scatter_reduce(0, row_of_token, divergence, "amax")
            )
    lower, upper = _bounds(threshold)
    if estimator == "k1":
        return (math.log(lower or 1 / upper) <= divergence) & (divergence <= math.log(upper))
    return divergence <= upper


def _threshold_faults(name: str, text: str, is_ratio: bool) -> Iterator[str]:
    if not _is_threshold(text, is_ratio):  # unquoted, 0.5_2 is the number 0.52
        form = "a ratio of at least 1, or two around 1 such as 0.5_2.0" if is_ratio else "a positive number"
        yield f"{_KEY}.{name}={text} should be {form}"


def _bounds(text: str) -> tuple[float | None, float]:
    lower, _, upper = text.rpartition("_")
    return float(lower) if lower else None, float(upper)


def _is_threshold(text: str, is_ratio: bool) -> bool:
    try:
        lower, upper = _bounds(text)
    except ValueError:
        return False
    return (lower is None or 0 < lower <= 1) and upper >= 1 if is_ratio else lower is None and upper > 0
