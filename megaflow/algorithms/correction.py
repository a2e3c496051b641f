"""Rollout correction: weights and masks for the gap between the policy that sampled and the one that is trained."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megaflow.algorithms.surrogates import sequence_mean
from megaflow.batch import Batch, Ragged
from megaflow.config.schema.algorithm import CorrectionConfig

_KEY = "algorithm.rollout_correction"


def correct(batch: Batch, config: CorrectionConfig) -> tuple[Batch | None, dict[str, float]]:
    """`importance_weights`, and a `response_mask` without the rejected tokens."""
    if not config.is_on:
        return None, {}
    mask: Ragged = batch["response_mask"]
    log_ratio = torch.where(mask.values, batch["old_log_probs"].values - batch["rollout_log_probs"].values, 0)

    def mean(values: Tensor) -> float:
        return float(values[mask.values].float().mean())

    columns = {}
    metrics = {"kl": mean(-log_ratio), "k3_kl": mean(log_ratio.exp() - log_ratio - 1)}
    if config.rollout_is:
        lower, upper = _bounds(config.rollout_is_threshold)
        level = log_ratio if config.rollout_is == "token" else mask.spread(mask.like(log_ratio).sum())
        ratio = level.clamp(-20, 20).exp()
        weights = ratio.clamp(max=upper) if lower is None else ratio * ((lower <= ratio) & (ratio <= upper))
        metrics |= {"rollout_is_mean": mean(weights), "rollout_is_ratio_fraction_high": mean(ratio > upper)}
        if config.rollout_is_batch_normalize:
            by_row = mask.like(weights * mask.values).sum() / mask.sum()
            weights = weights / max(mean(weights) if config.rollout_is == "token" else float(by_row.nanmean()), 1e-8)
        columns["importance_weights"] = mask.like(weights * mask.values)
    if config.rollout_rs:
        is_kept = _is_accepted(log_ratio.clamp(-20, 20), mask, config)
        metrics["rollout_rs_masked_fraction"] = mean(~is_kept)
        columns["response_mask"] = mask.like(mask.values & is_kept)
    return Batch(**columns), {f"rollout_corr/{name}": value for name, value in metrics.items()}


def correction_faults(config: CorrectionConfig) -> Iterator[str]:
    if bool(config.rollout_rs) != bool(config.rollout_rs_threshold):
        yield f"{_KEY}.rollout_rs and {_KEY}.rollout_rs_threshold go together"
    if config.bypass_mode and config.is_on:
        yield f"{_KEY}.bypass_mode cannot go with rollout_is or rollout_rs, which need the old policy's own pass"
    if config.rollout_is_batch_normalize and not config.rollout_is:
        yield f"{_KEY}.rollout_is_batch_normalize needs {_KEY}.rollout_is"
    of_ratio = {"rollout_is_threshold": True, "rollout_rs_threshold": (config.rollout_rs or "").endswith("k1")}
    for name, is_ratio in of_ratio.items():
        if (text := getattr(config, name)) is not None and not _is_threshold(text, is_ratio):
            # Unquoted, 0.5_2 is the number 0.52.
            form = "a ratio of at least 1, or two around 1 such as 0.5_2.0" if is_ratio else "a positive number"
            yield f"{_KEY}.{name}={text} should be {form}"


def _is_accepted(log_ratio: Tensor, mask: Ragged, config: CorrectionConfig) -> Tensor:
    assert config.rollout_rs and config.rollout_rs_threshold
    level, _, estimator = config.rollout_rs.rpartition("_")
    divergence = {"k1": -log_ratio, "k2": log_ratio.square() / 2, "k3": log_ratio.exp() - log_ratio - 1}[estimator]
    match level:
        case "seq_sum":
            divergence = mask.spread(mask.like(divergence).sum())
        case "seq_mean":
            divergence = sequence_mean(divergence, mask)
        case "seq_max":
            divergence = mask.spread(mask.like(divergence).padded().amax(1))
    lower, upper = _bounds(config.rollout_rs_threshold)
    if estimator == "k1":
        return (math.log(lower or 1 / upper) <= divergence) & (divergence <= math.log(upper))
    return divergence <= upper


def _bounds(text: str) -> tuple[float | None, float]:
    lower, _, upper = text.rpartition("_")
    return float(lower) if lower else None, float(upper)


def _is_threshold(text: str, is_ratio: bool) -> bool:
    try:
        lower, upper = _bounds(text)
    except ValueError:
        return False
    return (lower is None or 0 < lower <= 1) and upper >= 1 if is_ratio else lower is None and upper > 0
