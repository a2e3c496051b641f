"""The keys of the model and of each Megatron role."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.algorithm import KL_ESTIMATORS
from megaflow.config.schema.key import count, key
from megaflow.config.schema.lora import LoraConfig
from megaflow.config.schema.megatron import MegatronConfig, OptimConfig, TrainedConfig
from megaflow.config.schema.profiler import ProfilerConfig
from megaflow.config.schema.reward import RewardConfig

NO_REPLAY = "disabled"
REPLAY_OLD_POLICY = "R2"
REPLAY_SAMPLER = "R3"


@dataclass(frozen=True)
class ModelConfig:
    path: str | None = key(
        None, "A Hugging Face name, a folder with safetensors, or a checkpoint's folder", read_by=["generate", "eval"]
    )
    dtype: str = key(
        "auto",
        "`auto` is bf16 on a GPU and fp32 on a CPU. Sampling in fp32 needs a CPU",
        among=("auto", "float32", "bfloat16", "fp32", "bf16"),
        read_by=["generate"],
    )
    share_prompts: bool = key(True, "Compute each prefix that rows have in common once. It changes speed only")
    custom_chat_template: str | None = key(
        None,
        "A [chat template](data.md#another-template): a file, or the Jinja text. Checkpoints and `final/` carry it",
        unset="the model's own",
        read_by=["generate", "eval"],
    )
    trust_remote_code: bool = key(
        False, "Let a tokenizer run code from its model's folder", read_by=["generate", "eval"]
    )
    lora: LoraConfig = LoraConfig()
    override_config: dict[str, Any] = key(
        {},
        "These settings [take the place](models.md#changing-the-config) of those in the model's `config.json`",
        read_by=["generate"],
    )


@dataclass(frozen=True)
class PolicyLossConfig:
    loss_mode: str = key("vanilla", "A [policy loss](algorithms.md#policy-losses), or `FILE.py:NAME`")


@dataclass(frozen=True)
class RouterReplayConfig:
    mode: str = key(
        NO_REPLAY,
        "[Routing replay](routing-replay.md). `R3` trains on the sampler's experts, `R2` on the old-log-prob pass's",
        among=(NO_REPLAY, REPLAY_OLD_POLICY, REPLAY_SAMPLER),
    )


@dataclass(frozen=True)
class ActorConfig(TrainedConfig):
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    clip_ratio: float = key(0.2, "Both sides of the clip", least=0)
    clip_ratio_low: float = key(0.2, "The clip below 1", least=0)
    clip_ratio_high: float = key(0.2, "The clip above 1", least=0)
    clip_ratio_c: float = key(3.0, "The dual clip, for negative advantages", above=1)
    tau_pos: float = key(1.0, "The steepness of `sapo`'s gate for positive advantages", above=0)
    tau_neg: float = key(1.05, "Likewise for negative ones", above=0)
    entropy_coeff: float = key(0.0, "The entropy bonus")
    use_kl_loss: bool = key(False, "A KL term in the loss")
    kl_loss_coef: float = key(0.001, "Its weight", least=0)
    kl_loss_type: str = key("low_var_kl", "Its estimator", among=KL_ESTIMATORS)
    skip_zero_advantages: bool = key(
        True, "Leave [rows that cannot move the gradient](training.md#rows-without-a-gradient) out of the update"
    )
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class CriticModelConfig:
    path: str | None = key(
        None, "Any supported model with the actor's tokenizer. The value head is its `score.weight`, or else zero"
    )
    lora: LoraConfig = LoraConfig()


@dataclass(frozen=True)
class CriticConfig(TrainedConfig):
    optim: OptimConfig = OptimConfig(lr=1e-5)
    model: CriticModelConfig = CriticModelConfig()
    cliprange_value: float = key(0.5, "The value loss's clip", least=0)
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class ReferenceConfig:
    megatron: MegatronConfig = MegatronConfig()
    log_prob_max_token_len_per_gpu: int = count(16384, "Tokens a micro-batch")
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class RewardModelConfig:
    enable: bool = key(False, "Score with a frozen model", read_by=["eval"])
    model_path: str | None = key(None, "A sequence classifier with one label, of a supported family")
    weight: float = key(1.0, "The weight of its score")
    rule_weight: float | None = key(None, "The weight of the rule's score", unset="1 if a rule is named, else 0")
    max_token_len_per_gpu: int = count(16384, "Tokens a micro-batch. A longer conversation loses its start")
    megatron: MegatronConfig = MegatronConfig()


@dataclass(frozen=True)
class ScoreConfig(RewardConfig):
    reward_model: RewardModelConfig = RewardModelConfig()
