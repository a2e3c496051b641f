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
    model_path: str | None = key(None, "A model with the actor's tokenizer")
    max_token_len_per_gpu: int = count(16384, "Tokens a micro-batch")
    megatron: MegatronConfig = MegatronConfig()
    key: str | None = key(None, "Among several teachers, it gets the rows with this value")


@dataclass(frozen=True)
class DistillationLossConfig:
    loss_mode: str = key("k3", "The [divergence](distillation.md#the-losses) from the teacher")
    topk: int | None = key(32, "The teacher's likeliest tokens that `forward_kl_topk` reads", least=0)
    use_task_rewards: bool = key(True, "Keep the flow's own loss. If false, no reward is needed")
    distillation_loss_coef: float = key(1.0, "The divergence's weight beside that loss", least=0)
    use_policy_gradient: bool = key(False, "Take each token's estimate as a negative advantage, and not as a loss")
    policy_loss_mode: str = key("vanilla", "The [policy loss](algorithms.md#policy-losses) for those advantages")
    clip_ratio: float = key(0.2, "Both sides of its clip", least=0)
    clip_ratio_low: float = key(0.2, "Its clip below 1", least=0)
    clip_ratio_high: float = key(0.2, "Its clip above 1", least=0)
    loss_max_clamp: float | None = key(None, "The largest size of a token's divergence", least=0)
    log_prob_min_clamp: float | None = key(None, "`forward_kl_topk` raises lower log-probs to this")

    @property
    def is_exact(self) -> bool:
        return self.loss_mode in (EXACT_FORWARD, EXACT_REVERSE)

    @property
    def reads_only_sampled_token(self) -> bool:
        return not self.is_exact and self.loss_mode != TOP_K


@dataclass(frozen=True)
class DistillationConfig:
    enabled: bool = key(False, "Train the actor towards [teachers](distillation.md)")
    teacher_models: dict[str, Any] = key(
        {}, "The [teachers](distillation.md#teachers), as `distillation.teacher_models.NAME.model_path=MODEL`"
    )
    teacher_key: str = key("data_source", "The column by which each row goes to one of several teachers")
    teacher_temperature: float | None = key(
        None, "What the teachers' logits are divided by", least=0.01, unset="the student's"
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
