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
        None,
        "This is the model. Give a Hugging Face name, a folder with safetensors, or a checkpoint's folder",
        read_by=["generate", "eval"],
    )
    dtype: str = key(
        "auto",
        "The models compute in this type. `auto` means bf16 on a GPU and fp32 on a CPU. Sampling in fp32 needs a CPU",
        among=("auto", "float32", "bfloat16", "fp32", "bf16"),
        read_by=["generate"],
    )
    share_prompts: bool = key(
        True, "A prefix that several rows have in common is computed once. This changes only the speed"
    )
    custom_chat_template: str | None = key(
        None,
        "This [chat template](data.md#another-template) replaces the model's own, also in checkpoints and `final/`. "
        "Give a file, or the Jinja text",
        unset="the model's own",
        read_by=["generate", "eval"],
    )
    trust_remote_code: bool = key(
        False, "A tokenizer may run code from its model's folder", read_by=["generate", "eval"]
    )
    lora: LoraConfig = LoraConfig()
    override_config: dict[str, Any] = key(
        {},
        "These settings [replace](models.md#changing-the-config) those in the model's `config.json`, also in "
        "checkpoints and `final/`",
        read_by=["generate"],
    )


@dataclass(frozen=True)
class PolicyLossConfig:
    loss_mode: str = key(
        "vanilla", "The actor trains on this [policy loss](algorithms.md#policy-losses). Your own is `FILE.py:NAME`"
    )


@dataclass(frozen=True)
class RouterReplayConfig:
    mode: str = key(
        NO_REPLAY,
        "This turns on [routing replay](routing-replay.md). `R3` trains on the experts that the sampler chose, and "
        "`R2` on those of the pass for old log-probs",
        among=(NO_REPLAY, REPLAY_OLD_POLICY, REPLAY_SAMPLER),
    )


@dataclass(frozen=True)
class ActorConfig(TrainedConfig):
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    clip_ratio: float = key(0.2, "This sets both `clip_ratio_low` and `clip_ratio_high`", least=0)
    clip_ratio_low: float = key(0.2, "The ratio to the old policy is clipped at 1 minus this", least=0)
    clip_ratio_high: float = key(0.2, "The ratio to the old policy is clipped at 1 plus this", least=0)
    clip_ratio_c: float = key(
        3.0,
        "The ratio counts for at most this: in `vanilla` where the advantage is negative, and in `dppo` always",
        above=1,
    )
    tau_pos: float = key(1.0, "The gate of the `sapo` loss is this steep where the advantage is positive", above=0)
    tau_neg: float = key(1.05, "The gate of the `sapo` loss is this steep where the advantage is negative", above=0)
    entropy_coeff: float = key(0.0, "The entropy is multiplied by this, and subtracted from the loss")
    use_kl_loss: bool = key(False, "The KL divergence from the reference is added to the loss")
    kl_loss_coef: float = key(0.001, "The KL term of the loss is multiplied by this", least=0)
    kl_loss_type: str = key(
        "low_var_kl", "The KL term of the loss uses this [estimator](algorithms.md#kl-terms)", among=KL_ESTIMATORS
    )
    skip_zero_advantages: bool = key(
        True, "[Rows that cannot move the gradient](training.md#rows-without-a-gradient) are left out of the update"
    )
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class CriticModelConfig:
    path: str | None = key(
        None,
        "The critic starts from this model, which needs the actor's tokenizer. Its value head is the model's "
        "`score.weight`, or else starts at zero",
    )
    lora: LoraConfig = LoraConfig()


@dataclass(frozen=True)
class CriticConfig(TrainedConfig):
    optim: OptimConfig = OptimConfig(lr=1e-5)
    model: CriticModelConfig = CriticModelConfig()
    cliprange_value: float = key(
        0.5, "In the value loss, a new value is clipped to within this of the old one", least=0
    )
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class ReferenceConfig:
    megatron: MegatronConfig = MegatronConfig()
    log_prob_max_token_len_per_gpu: int | None = count(
        None, "A micro-batch of the reference has at most this many tokens on each rank"
    )
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class RewardModelConfig:
    enable: bool = key(False, "A frozen [reward model](flows.md#reward-models) scores the responses", read_by=["eval"])
    model_path: str | None = key(
        None, "This is the reward model. It is a sequence classifier with one label, of a supported family"
    )
    weight: float = key(1.0, "The reward model's score is multiplied by this")
    rule_weight: float | None = key(
        None,
        "The score of the scorer or function is multiplied by this, and added to the reward model's",
        unset="1 if a rule is named, else 0",
    )
    max_token_len_per_gpu: int = count(
        16384,
        "A micro-batch of the reward model has at most this many tokens. A conversation that is too long counts as an "
        "error, or loses its start if you have changed this key",
    )
    megatron: MegatronConfig = MegatronConfig()


@dataclass(frozen=True)
class ScoreConfig(RewardConfig):
    reward_model: RewardModelConfig = RewardModelConfig()
