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
    model_path: str | None = key(None, "The teacher. It needs the actor's tokenizer")
    max_token_len_per_gpu: int = count(16384, "Tokens in the teacher's micro-batch, on each rank")
    megatron: MegatronConfig = MegatronConfig()
    key: str | None = key(None, "The value that sends a row to this teacher, if there are several")


@dataclass(frozen=True)
class DistillationLossConfig:
    loss_mode: str = key("k3", "The [divergence](distillation.md#the-losses) from the teacher")
    topk: int | None = key(32, "The k of `forward_kl_topk`", least=0)
    use_task_rewards: bool = key(True, "Keep the flow's own loss too. If false, no reward is needed")
    distillation_loss_coef: float = key(1.0, "Weight of the divergence beside the flow's loss", least=0)
    use_policy_gradient: bool = key(False, "Use each token's negative divergence as its advantage, not as a loss")
    policy_loss_mode: str = key("vanilla", "The [policy loss](algorithms.md#policy-losses) under `use_policy_gradient`")
    clip_ratio: float = key(0.2, "Both clip ratios of that policy loss", least=0)
    clip_ratio_low: float = key(0.2, "That loss clips the ratio at 1 minus this", least=0)
    clip_ratio_high: float = key(0.2, "That loss clips the ratio at 1 plus this", least=0)
    loss_max_clamp: float | None = key(None, "Cap on the absolute value of a token's divergence", least=0)
    log_prob_min_clamp: float | None = key(None, "Floor on log-probs in `forward_kl_topk`")

    @property
    def is_exact(self) -> bool:
        return self.loss_mode in (EXACT_FORWARD, EXACT_REVERSE)

    @property
    def reads_only_sampled_token(self) -> bool:
        return not self.is_exact and self.loss_mode != TOP_K


@dataclass(frozen=True)
class DistillationConfig:
    enabled: bool = key(False, "[Distil](distillation.md) teachers into the actor")
    teacher_models: dict[str, Any] = key(
        {}, "The [teachers](distillation.md#teachers), each as `distillation.teacher_models.NAME.model_path=MODEL`"
    )
    teacher_key: str = key("data_source", "Column that chooses among several teachers")
    teacher_temperature: float | None = key(None, "Temperature of the teachers", least=0.01, unset="the student's")
    distillation_loss: DistillationLossConfig = DistillationLossConfig()

    @property
    def replaces_task(self) -> bool:
        """Say whether the teachers are the only signal."""
        return self.enabled and not self.distillation_loss.use_task_rewards

    @property
    def teacher_names(self) -> list[str]:
        """Return the teachers. verl always lists the default one, so beside others it counts only with a model."""
        default = self.teacher_models.get(DEFAULT_TEACHER)
        has_default = isinstance(default, dict) and default.get("model_path")
        names = [name for name in self.teacher_models if name != DEFAULT_TEACHER or has_default]
        return (names or [DEFAULT_TEACHER]) if self.enabled else []
