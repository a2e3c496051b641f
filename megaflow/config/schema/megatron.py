"""The keys that Megatron roles have in common."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

AGGREGATION_MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
DEFAULT_MAX_TOKENS = 16384  # of a micro-batch, where neither a key nor a card says otherwise
BY_THE_PLAN = "[what fits](planning.md#what-the-plan-chooses)"


_MOMENT_TYPES = ("fp32", "bf16")


@dataclass(frozen=True)
class OptimizerOverrides:
    optimizer_cpu_offload: bool = key(
        False, "Keep and update AdamW's state [on the host](long-sequences.md#the-optimizer-on-the-host)"
    )
    optimizer_offload_fraction: float = key(1.0, "Share of the state that is on the host", least=0, most=1)
    overlap_cpu_optimizer_d2h_h2d: bool = key(False, "Overlap the host's updates with the copies")
    use_precision_aware_optimizer: bool = key(False, "Allow moments in bf16. Needs Transformer Engine")
    exp_avg_dtype: str = key("fp32", "Type of AdamW's first moment", among=_MOMENT_TYPES)
    exp_avg_sq_dtype: str = key("fp32", "Type of AdamW's second moment", among=_MOMENT_TYPES)

    @property
    def share_on_host(self) -> float:
        return self.optimizer_offload_fraction if self.optimizer_cpu_offload else 0

    @property
    def moment_types(self) -> tuple[str, str]:
        return (self.exp_avg_dtype, self.exp_avg_sq_dtype) if self.use_precision_aware_optimizer else ("fp32", "fp32")


@dataclass(frozen=True)
class OptimConfig:
    lr: float = key(1e-6, "Peak learning rate", least=0)
    betas: tuple[float, ...] = key((0.9, 0.999), "AdamW's betas", least=0, below=1)
    eps: float = key(1e-8, "AdamW's epsilon", above=0)
    weight_decay: float = key(0.01, "AdamW's weight decay. Norms and biases have none", least=0)
    clip_grad: float = key(1.0, "Maximum gradient norm. 0 turns clipping off", least=0)
    lr_warmup_steps: int = key(-1, "Warm-up steps. -1 uses `lr_warmup_steps_ratio`", least=-1)
    lr_warmup_steps_ratio: float = key(0.0, "Warm-up as a share of the run", least=0, most=1)
    lr_warmup_init: float = key(0.0, "Learning rate at the start of the warm-up", least=0)
    lr_decay_style: str = key(
        "constant", "Learning rate schedule after the warm-up", among=("constant", "linear", "cosine")
    )
    lr_decay_steps: int | None = count(None, "Step at which the decay ends, warm-up included", unset="the whole run")
    min_lr: float = key(0.0, "Learning rate at the end of the decay", least=0)
    override_optimizer_config: OptimizerOverrides = OptimizerOverrides()


@dataclass(frozen=True)
class TransformerOverrides:
    recompute_granularity: str | None = key(
        None,
        "Activation recomputation. `full` recomputes whole layers",
        among=("full", "selective", "none"),
        unset=BY_THE_PLAN,
    )
    recompute_method: str | None = key(
        None,
        "Under `full`: `uniform` recomputes all layers in runs of `recompute_num_layers`, and `block` that many of "
        "each stage",
        among=("uniform", "block"),
        unset="`uniform`",
    )
    recompute_num_layers: int | None = count(None, "Number of layers for `recompute_method`", unset="1")
    num_layers_in_first_pipeline_stage: int | None = count(
        None, "Layers in the first stage. Other stages share the rest"
    )
    num_layers_in_last_pipeline_stage: int | None = count(None, "Layers in the last stage. Other stages share the rest")
    pipeline_model_parallel_layout: str | None = key(None, "[Explicit layers](placement.md#pipelines) of each stage")

    @property
    def has_recompute_keys(self) -> bool:
        return bool(self.recompute_granularity or self.recompute_method or self.recompute_num_layers)

    def recomputed_layers(self, layers: int, virtual_stages: int) -> int:
        """Return how many of a stage's layers are recomputed whole."""
        if self.recompute_granularity != "full":
            return 0
        if self.recompute_method == "block":
            return min((self.recompute_num_layers or 1) * virtual_stages, layers)
        return layers


@dataclass(frozen=True)
class MegatronConfig:
    tensor_model_parallel_size: int = count(1, "Tensor parallel size (TP), within one node")
    pipeline_model_parallel_size: int = count(1, "Pipeline stages (PP). What TP, CP and PP leave is data parallel (DP)")
    virtual_pipeline_model_parallel_size: int | None = count(None, "Virtual stages on each rank, for a smaller bubble")
    expert_model_parallel_size: int = count(1, "Expert parallel size (EP). TP never splits an expert")
    context_parallel_size: int = count(1, "[Context parallel](long-sequences.md#context-parallelism) size (CP)")
    sequence_parallel: bool = key(True, "At TP above 1, shard the activations between layers too")
    param_offload: bool | None = key(None, "Move parameters to the host while another role works", unset=BY_THE_PLAN)
    override_transformer_config: TransformerOverrides = TransformerOverrides()
    transformer_kwargs: dict[str, Any] = key(
        {},
        "Further options for Megatron's `TransformerConfig`. Other names under `override_transformer_config` go here "
        "too",
    )
    full_determinism: bool = key(
        False, "Sum gradients in a fixed order on a GPU, so that [training repeats](gpus.md#what-repeats)"
    )


@dataclass(frozen=True)
class TrainedMegatronConfig(MegatronConfig):
    use_distributed_optimizer: bool = key(True, "Shard the optimizer's state over the DP ranks")
    grad_offload: bool | None = key(None, "Free gradient memory while another role works", unset=BY_THE_PLAN)
    optimizer_offload: bool | None = key(
        None, "Move the optimizer's state to the host while another role works", unset=BY_THE_PLAN
    )
    recompute_logits: bool | None = key(None, "Recompute the head's logits in the backward pass", unset=BY_THE_PLAN)

    @property
    def keeps_logits(self) -> bool:
        return self.recompute_logits is False


@dataclass(frozen=True)
class TrainedConfig:
    optim: OptimConfig = OptimConfig()
    megatron: TrainedMegatronConfig = TrainedMegatronConfig()
    ppo_mini_batch_size: int | None = count(
        None, "Prompts, with all their responses, or examples in one update. It must divide `data.train_batch_size`"
    )
    ppo_epochs: int = count(1, "Passes over each step's batch")
    shuffle: bool = key(False, "Reshuffle the mini-batches for each pass")
    ppo_max_token_len_per_gpu: int | None = count(
        None,
        "Tokens in a micro-batch, on each CP rank. A shared prefix counts once, plus 1/32 for each further row",
        unset=BY_THE_PLAN,
    )
    ppo_micro_batch_size_per_gpu: int | None = count(None, "Maximum responses in a micro-batch")
    loss_agg_mode: str = key(
        "token-mean",
        "How token losses are [aggregated](algorithms.md#from-tokens-to-one-loss)",
        among=AGGREGATION_MODES,
    )
    loss_scale_factor: int | None = count(None, "Further divisor of the loss under `seq-mean-token-sum-norm`")
