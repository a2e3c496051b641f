"""Every config key, with its default and its meaning. `docs/keys.md` is generated from this."""

import operator
from dataclasses import dataclass, field
from typing import Any

from megaflow.config.schema.algorithm import AlgorithmConfig
from megaflow.config.schema.data import DataConfig
from megaflow.config.schema.distillation import DEFAULT_TEACHER, DistillationConfig
from megaflow.config.schema.key import key
from megaflow.config.schema.megatron import DEFAULT_MAX_TOKENS
from megaflow.config.schema.reward import JUDGE_ROLE, JudgeConfig
from megaflow.config.schema.roles import ActorConfig, CriticConfig, ModelConfig, ReferenceConfig, ScoreConfig
from megaflow.config.schema.rollout import RolloutConfig
from megaflow.config.schema.trainer import GlobalProfilerConfig, PlacementConfig, TrainerConfig


@dataclass(frozen=True)
class Config:
    flow: str = key(
        "rl",
        "The [driver program](flows.md): `rl`, `sft`, `reward_model`, `dpo`, `kto`, `safe_rlhf`, `rest`, or your own "
        "as `FILE.py:NAME`",
    )
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    actor: ActorConfig = ActorConfig()
    critic: CriticConfig = CriticConfig()
    ref: ReferenceConfig = ReferenceConfig()
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    algorithm: AlgorithmConfig = AlgorithmConfig()
    reward: ScoreConfig = field(default_factory=ScoreConfig)
    cost: ScoreConfig = field(default_factory=ScoreConfig)
    roles: dict[str, Any] = key(
        {}, "[Keys of your flow's own roles](extending.md#a-roles-own-keys), as `roles.NAME.KEY=VALUE`"
    )
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    trainer: TrainerConfig = TrainerConfig()
    custom: dict[str, Any] = key({}, "Values for [your own flow](extending.md), as `custom.NAME=VALUE`")
    distillation: DistillationConfig = field(default_factory=DistillationConfig)
    judge: JudgeConfig = field(default_factory=JudgeConfig)
    global_profiler: GlobalProfilerConfig = GlobalProfilerConfig()
    # This is no key. For each value from the environment, it has the path, the written form and the value.
    interpolations: list[list[Any]] = field(default_factory=list, compare=False, repr=False)

    @property
    def old_policy_max_tokens(self) -> int:
        """Return a micro-batch's tokens in the actor's pass for old log-probs."""
        return self.rollout.log_prob_max_token_len_per_gpu or DEFAULT_MAX_TOKENS

    @property
    def prompts_in_flight(self) -> int:
        """Return the most prompts of the training data that are being sampled at one time."""
        if self.algorithm.max_staleness:
            return (self.algorithm.max_staleness + 1) * self.data.train_batch_size
        return self.data.gen_batch_size or self.data.train_batch_size


def value_of(config: Config, key: str) -> Any:
    """Return the value of a dotted key. One under `custom` that is not set is None."""
    section, _, name = key.partition(".")
    return config.custom.get(name) if section == "custom" else operator.attrgetter(key)(config)


SCORE_SECTIONS = "reward", "cost"
# The roles of the built-in flows. A recipe may place one that its run does not have.
BUILT_IN_ROLES = (
    "actor",
    "critic",
    "cost_critic",
    "ref",
    "reward_model",
    "cost_model",
    "rollout",
    DEFAULT_TEACHER,
    JUDGE_ROLE,
)
# The flows that do the work of verl's two trainers.
VERL_PPO_FLOW = "rl"
VERL_SFT_FLOW = "sft"

# A key on the left, or each key below it, follows the one on the right unless it is set itself.
INHERITED = {
    "actor.ppo_mini_batch_size": "data.train_batch_size",
    "actor.loss_scale_factor": "data.max_response_length",
    "actor.clip_ratio_low": "actor.clip_ratio",
    "actor.clip_ratio_high": "actor.clip_ratio",
    "critic.model.path": "model.path",
    "critic.ppo_mini_batch_size": "actor.ppo_mini_batch_size",
    "critic.ppo_epochs": "actor.ppo_epochs",
    "critic.shuffle": "actor.shuffle",
    "critic.ppo_max_token_len_per_gpu": "actor.ppo_max_token_len_per_gpu",
    "critic.loss_agg_mode": "actor.loss_agg_mode",
    "critic.loss_scale_factor": "actor.loss_scale_factor",
    "distillation.distillation_loss.clip_ratio_low": "distillation.distillation_loss.clip_ratio",
    "distillation.distillation_loss.clip_ratio_high": "distillation.distillation_loss.clip_ratio",
    "ref.megatron": "actor.megatron",
    "ref.log_prob_max_token_len_per_gpu": "actor.ppo_max_token_len_per_gpu",
    "rollout.log_prob_max_token_len_per_gpu": "actor.ppo_max_token_len_per_gpu",
    "rollout.profiler": "actor.profiler",
}
