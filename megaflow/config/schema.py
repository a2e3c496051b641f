"""Every config key and its default. `docs/configuration.md` explains them."""

from dataclasses import dataclass, field
from typing import Any


def _key(default: Any, **rules: Any) -> Any:
    """A key with rules for `config.keys`: `least`, `most`, `above`, `below` or `among`."""
    return field(default=default, metadata=rules)


def _count(default: int | None) -> Any:
    return _key(default, least=1)


AGGREGATION_MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
_KL_NAMES = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
KL_ESTIMATORS = _KL_NAMES + tuple(f"{name}+" for name in _KL_NAMES)


@dataclass(frozen=True)
class DataConfig:
    train_files: Any = None
    val_files: Any = None
    prompt_key: str = "prompt"
    reward_fn_key: str = "data_source"
    train_batch_size: int = _count(1024)
    max_prompt_length: int = _count(512)
    max_response_length: int = _count(512)
    filter_overlong_prompts: bool = False
    shuffle: bool = True


@dataclass(frozen=True)
class ModelConfig:
    path: str | None = None
    dtype: str = _key("auto", among=("auto", "float32", "bfloat16", "fp32", "bf16"))
    share_prompts: bool = True


@dataclass(frozen=True)
class OptimConfig:
    lr: float = _key(1e-6, least=0)
    betas: tuple[float, ...] = _key((0.9, 0.999), least=0, below=1)
    eps: float = _key(1e-8, above=0)
    weight_decay: float = _key(0.01, least=0)
    clip_grad: float = _key(1.0, least=0)
    lr_warmup_steps: int = _key(-1, least=-1)
    lr_warmup_steps_ratio: float = _key(0.0, least=0, most=1)
    lr_warmup_init: float = _key(0.0, least=0)
    lr_decay_style: str = _key("constant", among=("constant", "linear", "cosine"))
    lr_decay_steps: int | None = _count(None)
    min_lr: float = _key(0.0, least=0)


@dataclass(frozen=True)
class TransformerOverrides:
    recompute_granularity: str | None = _key(None, among=("full", "selective"))
    recompute_method: str | None = _key(None, among=("uniform", "block"))
    recompute_num_layers: int | None = _count(None)
    num_layers_in_first_pipeline_stage: int | None = _count(None)
    num_layers_in_last_pipeline_stage: int | None = _count(None)


@dataclass(frozen=True)
class MegatronConfig:
    tensor_model_parallel_size: int = _count(1)
    pipeline_model_parallel_size: int = _count(1)
    virtual_pipeline_model_parallel_size: int | None = _count(None)
    expert_model_parallel_size: int = _count(1)
    context_parallel_size: int = _count(1)
    sequence_parallel: bool = True
    param_offload: bool | None = None
    override_transformer_config: TransformerOverrides = TransformerOverrides()


@dataclass(frozen=True)
class TrainedMegatronConfig(MegatronConfig):
    use_distributed_optimizer: bool = True
    grad_offload: bool | None = None
    optimizer_offload: bool | None = None


@dataclass(frozen=True)
class TrainedConfig:
    """What the actor and the critic have in common."""

    optim: OptimConfig = OptimConfig()
    megatron: TrainedMegatronConfig = TrainedMegatronConfig()
    ppo_mini_batch_size: int | None = _count(None)
    ppo_epochs: int = _count(1)
    ppo_max_token_len_per_gpu: int = _count(16384)
    ppo_micro_batch_size_per_gpu: int | None = _count(None)
    loss_agg_mode: str = _key("token-mean", among=AGGREGATION_MODES)
    loss_scale_factor: int | None = _count(None)


@dataclass(frozen=True)
class ActorConfig(TrainedConfig):
    clip_ratio: float = _key(0.2, least=0)
    clip_ratio_low: float = _key(0.2, least=0)
    clip_ratio_high: float = _key(0.2, least=0)
    clip_ratio_c: float = _key(3.0, above=1)
    entropy_coeff: float = 0.0
    use_kl_loss: bool = False
    kl_loss_coef: float = _key(0.001, least=0)
    kl_loss_type: str = _key("low_var_kl", among=KL_ESTIMATORS)


@dataclass(frozen=True)
class CriticModelConfig:
    path: str | None = None


@dataclass(frozen=True)
class CriticConfig(TrainedConfig):
    optim: OptimConfig = OptimConfig(lr=1e-5)
    model: CriticModelConfig = CriticModelConfig()
    cliprange_value: float = _key(0.5, least=0)


@dataclass(frozen=True)
class ReferenceConfig:
    megatron: MegatronConfig = MegatronConfig()
    log_prob_max_token_len_per_gpu: int = _count(16384)


@dataclass(frozen=True)
class ValidationSampling:
    n: int = _count(1)
    temperature: float = _key(0.0, least=0)
    top_p: float = _key(1.0, above=0, most=1)
    top_k: int = _key(-1, least=-1)


@dataclass(frozen=True)
class SyncConfig:
    backend: str = _key("auto", among=("auto", "direct", "full"))
    update_weights_bucket_megabytes: float = _key(512.0, above=0)


@dataclass(frozen=True)
class RolloutConfig:
    n: int = _count(1)
    temperature: float = _key(1.0, least=0.01)
    top_p: float = _key(1.0, above=0, most=1)
    top_k: int = _key(-1, least=-1)
    deterministic: bool = False
    tensor_model_parallel_size: int = _count(1)
    expert_parallel_size: int = _count(1)
    gpu_memory_utilization: float = _key(0.5, above=0, below=1)
    max_num_seqs: int = _count(1024)
    free_cache_engine: bool | None = None
    log_prob_max_token_len_per_gpu: int = _count(16384)
    val_kwargs: ValidationSampling = ValidationSampling()
    checkpoint_engine: SyncConfig = SyncConfig()
    engine_kwargs: dict[str, Any] = field(default_factory=lambda: {"sglang": {}})


@dataclass(frozen=True)
class KLControlConfig:
    type: str = _key("fixed", among=("fixed", "adaptive"))
    kl_coef: float = _key(0.001, least=0)
    target_kl: float = _key(0.1, above=0)
    horizon: int = _count(10000)


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: str = "gae"
    norm_adv_by_std_in_grpo: bool = True
    gamma: float = _key(1.0, least=0, most=1)
    lam: float = _key(1.0, least=0, most=1)
    use_kl_in_reward: bool = False
    kl_penalty: str = _key("kl", among=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = KLControlConfig()


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = None
    name: str = "compute_score"
    reward_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RewardConfig:
    scorer: str | None = None
    custom_reward_function: RewardFunctionConfig = field(default_factory=RewardFunctionConfig)
    truncated_score: float | None = None


@dataclass(frozen=True)
class PlacementConfig:
    pools: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainerConfig:
    project_name: str = "megaflow"
    experiment_name: str = "run"
    default_local_dir: str = "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    device: str = _key("auto", among=("auto", "cuda", "cpu"))
    nnodes: int = _count(1)
    n_gpus_per_node: int | None = _count(None)
    seed: int = _key(0, least=0, below=2**31)
    total_epochs: int = _count(30)
    total_training_steps: int | None = _count(None)
    critic_warmup: int = _key(0, least=0)
    val_before_train: bool = True
    test_freq: int = _key(-1, least=-1)
    save_freq: int = _key(-1, least=-1)
    stop_after_step: int | None = _count(None)
    resume_mode: str = _key("auto", among=("auto", "disable", "resume_path"))
    resume_from_path: str | None = None
    max_actor_ckpt_to_keep: int | None = _count(None)
    best_metric: str | None = None
    best_mode: str = _key("max", among=("max", "min"))
    max_logprob_gap: float | None = _key(None, above=0)


@dataclass(frozen=True)
class Config:
    flow: str = _key("rl", among=("rl",))
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    actor: ActorConfig = ActorConfig()
    critic: CriticConfig = CriticConfig()
    ref: ReferenceConfig = ReferenceConfig()
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    algorithm: AlgorithmConfig = AlgorithmConfig()
    reward: RewardConfig = field(default_factory=RewardConfig)
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    trainer: TrainerConfig = TrainerConfig()


# A key on the left, or each key below it, follows the one on the right unless it is set itself.
INHERITED = {
    "actor.ppo_mini_batch_size": "data.train_batch_size",
    "actor.loss_scale_factor": "data.max_response_length",
    "actor.clip_ratio_low": "actor.clip_ratio",
    "actor.clip_ratio_high": "actor.clip_ratio",
    "critic.model.path": "model.path",
    "critic.ppo_mini_batch_size": "actor.ppo_mini_batch_size",
    "critic.ppo_epochs": "actor.ppo_epochs",
    "critic.ppo_max_token_len_per_gpu": "actor.ppo_max_token_len_per_gpu",
    "critic.loss_agg_mode": "actor.loss_agg_mode",
    "critic.loss_scale_factor": "actor.loss_scale_factor",
    "ref.megatron": "actor.megatron",
    "ref.log_prob_max_token_len_per_gpu": "actor.ppo_max_token_len_per_gpu",
    "rollout.log_prob_max_token_len_per_gpu": "actor.ppo_max_token_len_per_gpu",
}
