"""The keys that Megatron roles have in common."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

AGGREGATION_MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
_SHARED_GPU = "on a shared GPU"


_MOMENT_TYPES = ("fp32", "bf16", "fp16", "fp8")


@dataclass(frozen=True)
class OptimizerOverrides:
    optimizer_cpu_offload: bool = key(
        False, "Keep AdamW's state [on the host](long-sequences.md#the-optimizer-on-the-host), and update there"
    )
    optimizer_offload_fraction: float = key(1.0, "The share of the state that is on the host", least=0, most=1)
    overlap_cpu_optimizer_d2h_h2d: bool = key(False, "Update one tensor on the host while others are copied")
    use_precision_aware_optimizer: bool = key(False, "Allow the two types below. It needs Transformer Engine")
    exp_avg_dtype: str = key(
        "fp32", "The type of AdamW's first moment. `plan` refuses `fp16` and `fp8`", among=_MOMENT_TYPES
    )
    exp_avg_sq_dtype: str = key("fp32", "The type of its second moment", among=_MOMENT_TYPES)

    @property
    def share_on_host(self) -> float:
        return self.optimizer_offload_fraction if self.optimizer_cpu_offload else 0

    @property
    def moment_types(self) -> tuple[str, str]:
        return (self.exp_avg_dtype, self.exp_avg_sq_dtype) if self.use_precision_aware_optimizer else ("fp32", "fp32")


@dataclass(frozen=True)
class OptimConfig:
    lr: float = key(1e-6, "AdamW's rate", least=0)
    betas: tuple[float, ...] = key((0.9, 0.999), "AdamW's two decay rates", least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon", above=0)
    weight_decay: float = key(0.01, "Norms and biases are spared", least=0)
    clip_grad: float = key(1.0, "The largest gradient norm; 0 is no limit", least=0)
    lr_warmup_steps: int = key(-1, "Steps of warm-up; -1 leaves it to the ratio", least=-1)
    lr_warmup_steps_ratio: float = key(0.0, "Warm-up as a share of the run, if no steps are given", least=0, most=1)
    lr_warmup_init: float = key(0.0, "The rate of a warm-up's first step", least=0)
    lr_decay_style: str = key("constant", "The schedule after warm-up", among=("constant", "linear", "cosine"))
    lr_decay_steps: int | None = count(None, "When the decay ends, warm-up included", unset="the whole run")
    min_lr: float = key(0.0, "The rate at which the decay ends", least=0)
    override_optimizer_config: OptimizerOverrides = OptimizerOverrides()


@dataclass(frozen=True)
class TransformerOverrides:
    recompute_granularity: str | None = key(None, "Activations to compute again", among=("full", "selective"))
    recompute_method: str | None = key(None, "For `full`", among=("uniform", "block"), unset="`uniform`")
    recompute_num_layers: int | None = count(None, "For `full`", unset="1")
    num_layers_in_first_pipeline_stage: int | None = count(None, "For an uneven pipeline")
    num_layers_in_last_pipeline_stage: int | None = count(None, "For an uneven pipeline")
    pipeline_model_parallel_layout: str | None = key(None, "Each stage's layers, [written out](placement.md#pipelines)")


@dataclass(frozen=True)
class MegatronConfig:
    tensor_model_parallel_size: int = count(1, "TP")
    pipeline_model_parallel_size: int = count(1, "PP. DP is what TP, CP and PP leave of the pool")
    virtual_pipeline_model_parallel_size: int | None = count(None, "Chunks a pipeline stage")
    expert_model_parallel_size: int = count(1, "EP. An expert is never divided by TP")
    context_parallel_size: int = count(
        1, "[CP](long-sequences.md#context-parallelism): the ranks that divide a micro-batch's tokens"
    )
    sequence_parallel: bool = key(True, "Applies at TP above 1")
    param_offload: bool | None = key(None, "Move parameters to the host while another role works", unset=_SHARED_GPU)
    override_transformer_config: TransformerOverrides = TransformerOverrides()
    transformer_kwargs: dict[str, Any] = key(
        {}, "Other options of Megatron's `TransformerConfig`. Those under `override_transformer_config` land here"
    )


@dataclass(frozen=True)
class TrainedMegatronConfig(MegatronConfig):
    use_distributed_optimizer: bool = key(True, "Divide the optimizer's state over DP")
    grad_offload: bool | None = key(None, "Drop gradients while another role works", unset=_SHARED_GPU)
    optimizer_offload: bool | None = key(None, "Likewise, move the optimizer's state to the host", unset=_SHARED_GPU)


@dataclass(frozen=True)
class TrainedConfig:
    optim: OptimConfig = OptimConfig()
    megatron: TrainedMegatronConfig = TrainedMegatronConfig()
    ppo_mini_batch_size: int | None = count(None, "Prompts or examples an update. It divides `data.train_batch_size`")
    ppo_epochs: int = count(1, "Passes over each step's batch")
    shuffle: bool = key(False, "Deal the prompts into mini-batches anew, at random, for each of those passes")
    ppo_max_token_len_per_gpu: int = count(
        16384, "Tokens a micro-batch, on each rank of CP; a shared prefix counts once, and 1/32 for each further row"
    )
    ppo_micro_batch_size_per_gpu: int | None = count(None, "A further limit on a micro-batch, in responses")
    loss_agg_mode: str = key("token-mean", "How tokens' losses become one", among=AGGREGATION_MODES)
    loss_scale_factor: int | None = count(None, "The divisor of `seq-mean-token-sum-norm`")
