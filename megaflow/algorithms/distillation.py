"""The loss that draws a student towards its teachers."""

from collections.abc import Callable

from torch import Tensor

from megaflow.algorithms.aggregation import Aggregation, Shares
from megaflow.algorithms.kl import kl_estimate
from megaflow.batch import Batch
from megaflow.config.schema.distillation import TOP_K, DistillationLossConfig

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
    elif config.reads_only_sampled_token and "importance_weights" in batch:  # the others do not depend on the sample
        term = aggregate.loss(divergences * batch["importance_weights"].values, mask)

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
