"""The keys of the model and of each Megatron role."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.algorithm import KL_ESTIMATORS
from megaflow.config.schema.key import count, key
from megaflow.config.schema.megatron import MegatronConfig, OptimConfig, TrainedConfig
from megaflow.config.schema.reward import RewardConfig
from megaflow.config.schema.trainer import ProfilerConfig

LORA_STARTS = "kaiming", "xavier"

NO_REPLAY = "disabled"
REPLAY_OLD_POLICY = "R2"
REPLAY_SAMPLER = "R3"


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(0, "Rank of the [LoRA adapters](lora.md). 0 trains the whole model", least=0, most=4096)
    alpha: float | None = key(None, "LoRA's alpha. An adapter's output is scaled by alpha / rank", unset="32")
    target_modules: tuple[str, ...] | None = key(
        None, "[Modules](lora.md#which-modules) that get adapters", unset="`all-linear`"
    )
    exclude_modules: tuple[str, ...] | None = key(None, "Modules that get none, named as in `target_modules`")
    adapter_path: str | None = key(None, "PEFT adapter to start from, with its rank, alpha and modules")
    lora_A_init_method: str = key("xavier", "Initialisation of A: `xavier`, or `kaiming` as in PEFT. B starts at zero")

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.adapter_path)


@dataclass(frozen=True)
class ModelConfig:
    path: str | None = key(None, "The model: a Hugging Face name, a folder with safetensors, or a checkpoint")
    dtype: str = key(
        "auto",
        "Compute type. `auto` is bf16 on a GPU and fp32 on a CPU. Sampling in fp32 needs a CPU",
        among=("auto", "float32", "bfloat16", "fp32", "bf16"),
    )
    share_prompts: bool = key(True, "Compute a shared prefix once. This changes only the speed")
    custom_chat_template: str | None = key(
        None,
        "A [chat template](data.md#another-template), as a file or Jinja text. Checkpoints and `final/` get it too",
        unset="the model's own",
    )
    trust_remote_code: bool = key(False, "Let a tokenizer run code from its model's folder")
    lora: LoraConfig = LoraConfig()
    override_config: dict[str, Any] = key(
        {},
        "[Changes](models.md#changing-the-config) to the model's `config.json`. Checkpoints and `final/` get them too",
    )


@dataclass(frozen=True)
class PolicyLossConfig:
    loss_mode: str = key("vanilla", "The [policy loss](algorithms.md#policy-losses), or your own as `FILE.py:NAME`")


@dataclass(frozen=True)
class RouterReplayConfig:
    mode: str = key(
        NO_REPLAY,
        "[Routing replay](routing-replay.md): `R3` trains on the sampler's experts, and `R2` on the old policy's",
        among=(NO_REPLAY, REPLAY_OLD_POLICY, REPLAY_SAMPLER),
    )


@dataclass(frozen=True)
class ActorConfig(TrainedConfig):
    policy_loss: PolicyLossConfig = PolicyLossConfig()
    router_replay: RouterReplayConfig = RouterReplayConfig()
    clip_ratio: float = key(0.2, "Sets both `clip_ratio_low` and `clip_ratio_high`", least=0)
    clip_ratio_low: float = key(0.2, "The ratio to the old policy is clipped at 1 minus this", least=0)
    clip_ratio_high: float = key(0.2, "The ratio to the old policy is clipped at 1 plus this", least=0)
    clip_ratio_c: float = key(
        3.0, "Dual-clip cap on the ratio: for negative advantages in `vanilla`, and always in `dppo`", above=1
    )
    tau_pos: float = key(1.0, "Temperature of the `sapo` gate for positive advantages", above=0)
    tau_neg: float = key(1.05, "Temperature of the `sapo` gate for negative advantages", above=0)
    entropy_coeff: float = key(0.0, "Weight of the entropy bonus")
    use_kl_loss: bool = key(False, "Add the KL divergence from the reference to the loss")
    kl_loss_coef: float = key(0.001, "Weight of the KL loss", least=0)
    kl_loss_type: str = key("low_var_kl", "[Estimator](algorithms.md#kl-terms) of the KL loss", among=KL_ESTIMATORS)
    skip_zero_advantages: bool = key(True, "Skip [rows without a gradient](training.md#rows-without-a-gradient)")
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class CriticModelConfig:
    path: str | None = key(
        None, "The critic's initial model, with the actor's tokenizer. Its value head is `score.weight`, or else zero"
    )
    lora: LoraConfig = LoraConfig()


@dataclass(frozen=True)
class CriticConfig(TrainedConfig):
    optim: OptimConfig = OptimConfig(lr=1e-5)
    model: CriticModelConfig = CriticModelConfig()
    cliprange_value: float = key(0.5, "Clip range of the value loss", least=0)
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class ReferenceConfig:
    megatron: MegatronConfig = MegatronConfig()
    log_prob_max_token_len_per_gpu: int | None = count(None, "Tokens in the reference's micro-batch, on each rank")
    profiler: ProfilerConfig = ProfilerConfig()


@dataclass(frozen=True)
class RewardModelConfig:
    enable: bool = key(False, "Score with a frozen [reward model](flows.md#reward-models)")
    model_path: str | None = key(None, "The reward model: a sequence classifier with one label, of a supported family")
    weight: float = key(1.0, "Weight of the reward model's score")
    rule_weight: float | None = key(
        None, "Weight of the scorer's or function's score, which is added", unset="1 if a rule is named, else 0"
    )
    max_token_len_per_gpu: int = count(
        16384,
        "Tokens in the reward model's micro-batch. A longer conversation is an error, or loses its start if you set "
        "this key",
    )
    megatron: MegatronConfig = MegatronConfig()


@dataclass(frozen=True)
class ScoreConfig(RewardConfig):
    reward_model: RewardModelConfig = RewardModelConfig()

    @property
    def rule_weight(self) -> float:
        """Return the weight of the scorer or function. Beside a reward model, it defaults to 0 unless one is named."""
        if not self.reward_model.enable:
            return 1.0
        if self.reward_model.rule_weight is not None:
            return self.reward_model.rule_weight
        return float(bool(self.scorer or self.custom_reward_function.path or self.reward_manager.module.path))
