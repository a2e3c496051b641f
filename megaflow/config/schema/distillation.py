"""The keys under `distillation`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key
from megaflow.config.schema.megatron import MegatronConfig

DEFAULT_TEACHER = "teacher_model"
TOP_K = "forward_kl_topk"
EXACT_FORWARD = "forward_kl_exact"
EXACT_REVERSE = "reverse_kl_exact"


@dataclass(frozen=True)
class TeacherConfig:
    model_path: str | None = key(None, "This is the teacher. It needs the actor's tokenizer")
    max_token_len_per_gpu: int = count(16384, "A micro-batch of the teacher has at most this many tokens on each rank")
    megatron: MegatronConfig = MegatronConfig()
    key: str | None = key(None, "Among several teachers, this one gets the rows that have this value")


@dataclass(frozen=True)
class DistillationLossConfig:
    loss_mode: str = key("k3", "The actor minimises this [divergence](distillation.md#the-losses) from the teacher")
    topk: int | None = key(32, "`forward_kl_topk` reads this many of the teacher's likeliest tokens", least=0)
    use_task_rewards: bool = key(
        True, "The flow's own loss is kept beside the divergence. If this is false, no reward is needed"
    )
    distillation_loss_coef: float = key(
        1.0, "The divergence is multiplied by this before it is added to the flow's loss", least=0
    )
    use_policy_gradient: bool = key(
        False, "The negative of each token's divergence is used as its advantage, and not as a loss"
    )
    policy_loss_mode: str = key(
        "vanilla",
        "Under `use_policy_gradient`, those advantages go into this [policy loss](algorithms.md#policy-losses)",
    )
    clip_ratio: float = key(0.2, "This sets both clips of that policy loss", least=0)
    clip_ratio_low: float = key(0.2, "That loss clips the ratio at 1 minus this", least=0)
    clip_ratio_high: float = key(0.2, "That loss clips the ratio at 1 plus this", least=0)
    loss_max_clamp: float | None = key(None, "A token's divergence is clamped to at most this size", least=0)
    log_prob_min_clamp: float | None = key(None, "`forward_kl_topk` raises lower log-probs to this")

    @property
    def is_exact(self) -> bool:
        return self.loss_mode in (EXACT_FORWARD, EXACT_REVERSE)

    @property
    def reads_only_sampled_token(self) -> bool:
        return not self.is_exact and self.loss_mode != TOP_K


@dataclass(frozen=True)
class DistillationConfig:
    enabled: bool = key(False, "The actor is trained towards [teachers](distillation.md)")
    teacher_models: dict[str, Any] = key(
        {},
        "These are the [teachers](distillation.md#teachers), each as "
        "`distillation.teacher_models.NAME.model_path=MODEL`",
    )
    teacher_key: str = key("data_source", "With several teachers, the value in this column says which one gets a row")
    teacher_temperature: float | None = key(
        None, "The teachers' logits are divided by this", least=0.01, unset="the student's"
    )
    distillation_loss: DistillationLossConfig = DistillationLossConfig()

    @property
    def replaces_task(self) -> bool:
        """Say whether the teachers are the only signal."""
        return self.enabled and not self.distillation_loss.use_task_rewards

    @property
    def teacher_names(self) -> list[str]:
        """verl's config always has the default entry, which does not count beside others unless it has a model."""
        default = self.teacher_models.get(DEFAULT_TEACHER)
        has_default = isinstance(default, dict) and default.get("model_path")
        names = [name for name in self.teacher_models if name != DEFAULT_TEACHER or has_default]
        return (names or [DEFAULT_TEACHER]) if self.enabled else []
