"""The actor's and the critic's losses, and the term that draws a student towards its teachers.

A loss gets a micro-batch's rows joined with the model's outputs. It returns its share of the mini-batch's loss and
of each metric, which the engine adds up. A metric's name gets its role's prefix, unless it has one.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from megaflow.algorithms.aggregation import Aggregation, Loss, Shares
from megaflow.algorithms.kl import kl_estimate
from megaflow.algorithms.surrogates import (
    AVERAGED_BY_SEQUENCE,
    SURROGATES,
    Surrogate,
    geo_mean,
    log_ratio,
    sequence_mean,
    vanilla,
)
from megaflow.batch import Batch
from megaflow.config.schema.distillation import TOP_K, DistillationLossConfig
from megaflow.config.schema.roles import ActorConfig, CriticConfig

DISTILLATION_LOSS = "distillation/loss"


def with_distillation(
    batch: Batch,
    aggregate: Aggregation,
    config: DistillationLossConfig,
    task_loss: Callable[..., Shares],
    task_weight: float = 1.0,
    policy_loss: Callable[..., Shares] | None = None,
) -> Shares:
    """Return the task's loss plus the divergence. With a `policy_loss`, that gets the divergences as advantages."""
    mask = batch["response_mask"]
    divergences, diagnostics = _divergences(batch, config)
    diagnostics["abs_loss"] = divergences.abs()
    if config.loss_max_clamp is not None:
        divergences = divergences.clamp(-config.loss_max_clamp, config.loss_max_clamp)
    term = measured = aggregate.loss(divergences, mask)
    if policy_loss:
        term, _ = policy_loss(batch.join(advantages=mask.like(-divergences.detach())), aggregate=aggregate)
    elif config.reads_only_sampled_token:  # the others do not depend on the sample
        term = aggregate.loss(_weighted(divergences, batch), mask)

    of_task, metrics = task_loss(batch, aggregate=aggregate)
    loss = task_weight * of_task + (config.distillation_loss_coef if config.use_task_rewards else 1) * term
    means = {f"distillation/{name}": aggregate.token_mean(values, mask) for name, values in diagnostics.items()}
    return loss, metrics | means | {DISTILLATION_LOSS: measured, "loss": loss}


def _divergences(batch: Batch, config: DistillationLossConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each token's divergence, and what else there is to know of it."""
    if config.is_exact:
        return batch["exact_kl"].values, {}
    if config.loss_mode != TOP_K:
        return kl_estimate(batch["log_probs"].values, batch["teacher_log_probs"].values, config.loss_mode), {}
    student = batch["top_log_probs"].values
    teacher = batch["teacher_top_log_probs"].values
    diagnostics = {
        "student_mass": student.exp().sum(1),
        "teacher_mass": teacher.exp().sum(1),
        "overlap_ratio": batch["top_overlap"].values,
    }
    if config.log_prob_min_clamp is not None:
        student = student.clamp(min=config.log_prob_min_clamp)
        teacher = teacher.clamp(min=config.log_prob_min_clamp)
    # Over a part of the vocabulary the sum can be negative, which would reward the student for overshooting.
    return (teacher.exp() * (teacher - student)).sum(1).clamp(min=0), diagnostics


def policy_loss(
    batch: Batch,
    config: ActorConfig,
    aggregate: Aggregation,
    surrogate: Surrogate = vanilla,
    sampler_is_old_policy: bool = False,
    gap: Callable[[Tensor, Batch, Aggregation], dict[str, Tensor]] | None = None,
) -> Shares:
    """Return the surrogate under any importance weights, less the entropy bonus, plus the KL term.

    `gap` adds the metrics that compare the log-probs with the sampler's.
    """
    mask = batch["response_mask"]
    log_probs = batch["log_probs"].values
    entropy = batch["entropy"].values
    metrics = gap(log_probs, batch, aggregate) if gap else {}
    batch = Batch(old_log_probs=mask.like(log_probs.detach())).join(batch)  # an on-policy update is its own old policy
    if sampler_is_old_policy:
        batch = batch.join(old_log_probs=batch["rollout_log_probs"])

    result = surrogate(batch, config)
    losses, per_token = (result, {}) if isinstance(result, Tensor) else result
    losses = _weighted(losses, batch, by_sequence=surrogate is geo_mean)
    mode = "seq-mean-token-mean" if surrogate in AVERAGED_BY_SEQUENCE else aggregate.mode
    loss = metrics["pg_loss"] = replace(aggregate, mode=mode).loss(losses, mask)

    per_token = per_token | {"ppo_kl": -log_ratio(batch), "entropy": entropy}
    metrics |= {name: aggregate.token_mean(values, mask) for name, values in per_token.items()}
    if config.entropy_coeff:
        metrics["entropy_loss"] = aggregate.loss(entropy, mask)
        loss = loss - config.entropy_coeff * metrics["entropy_loss"]
    if config.use_kl_loss:
        kl = kl_estimate(log_probs, batch["ref_log_probs"].values, config.kl_loss_type)
        metrics["kl_loss"] = aggregate.loss(kl, mask)
        loss = loss + config.kl_loss_coef * metrics["kl_loss"]
    return loss, metrics | {"loss": loss}


def _weighted(losses: Tensor, batch: Batch, by_sequence: bool = False) -> Tensor:
    """Multiply by any importance weights: each token's own, or their geometric mean over its sequence."""
    if "importance_weights" not in batch:
        return losses
    weights = batch["importance_weights"].values
    if by_sequence:
        weights = sequence_mean((weights + 1e-10).log(), batch["response_mask"]).exp()
    return losses * weights


def is_zero_without_advantage(config: ActorConfig) -> bool:
    """Say whether `policy_loss` is sure to be zero, with its gradient, for a row whose advantages are all zero."""
    return config.policy_loss.loss_mode in SURROGATES and not config.entropy_coeff and not config.use_kl_loss


def rows_with_advantage(batch: Batch) -> list[int]:
    """Return the rows that have an advantage. If none has, one group is returned, so that there are metrics."""
    mask = batch["response_mask"]
    counts = mask.like(mask.values & (batch["advantages"].values != 0)).sum()
    if counts.any():
        return counts.nonzero()[:, 0].tolist()
    trained_tokens = mask.sum()
    return next((rows for rows in batch.rows_by("group") if trained_tokens[rows].any()), [0])


def with_supervised_term(batch: Batch, loss: Loss, coefficient: float, aggregate: Aggregation) -> Shares:
    """`loss` on the sampled rows, plus the likelihood loss, divided as in `aggregate`, on the `is_supervised` ones."""
    mask = batch["response_mask"]
    is_supervised = mask.spread(batch["is_supervised"])
    value, metrics = loss(batch.join(response_mask=mask.like(mask.values & ~is_supervised)))
    term = aggregate.loss(-batch["log_probs"].values, mask.like(mask.values & is_supervised))
    value = value + coefficient * term
    return value, metrics | {"ptx_loss": term, "loss": value}


def value_loss(batch: Batch, config: CriticConfig, aggregate: Aggregation) -> Shares:
    """Half the larger of the plain and the clipped squared errors."""
    mask = batch["response_mask"]
    new = batch["predictions"].values
    old = batch["values"].values
    plain = (new - batch["returns"].values).square()
    clipped = (new.clamp(old - config.cliprange_value, old + config.cliprange_value) - batch["returns"].values).square()
    loss = aggregate.loss(torch.maximum(plain, clipped) / 2, mask)
    return loss, {
        "vf_loss": loss,
        "vf_clipfrac": aggregate.token_mean(clipped > plain, mask),
        "vpred_mean": aggregate.token_mean(new, mask),
    }
