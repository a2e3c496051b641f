"""The keys that Megatron roles have in common."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

AGGREGATION_MODES = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
DEFAULT_MAX_TOKENS = 16384  # of a micro-batch, where neither a key nor a card says otherwise
BY_THE_PLAN = "[what fits](planning.md#what-the-plan-chooses)"


_MOMENT_TYPES = ("fp32", "bf16", "fp16", "fp8")


@dataclass(frozen=True)
class OptimizerOverrides:
    optimizer_cpu_offload: bool = key(
        False, "AdamW keeps its state [on the host](long-sequences.md#the-optimizer-on-the-host), and updates there"
    )
    optimizer_offload_fraction: float = key(
        1.0, "Under `optimizer_cpu_offload`, this share of the state is on the host", least=0, most=1
    )
    overlap_cpu_optimizer_d2h_h2d: bool = key(False, "The host updates one tensor while others are being copied")
    use_precision_aware_optimizer: bool = key(
        False, "AdamW's moments may then have other types than fp32. That needs Transformer Engine"
    )
    exp_avg_dtype: str = key(
        "fp32", "AdamW's first moment has this type. `plan` refuses `fp16` and `fp8`", among=_MOMENT_TYPES
    )
    exp_avg_sq_dtype: str = key(
        "fp32", "AdamW's second moment has this type. `plan` refuses `fp16` and `fp8`", among=_MOMENT_TYPES
    )

    @property
    def share_on_host(self) -> float:
        return self.optimizer_offload_fraction if self.optimizer_cpu_offload else 0

    @property
    def moment_types(self) -> tuple[str, str]:
        return (self.exp_avg_dtype, self.exp_avg_sq_dtype) if self.use_precision_aware_optimizer else ("fp32", "fp32")


@dataclass(frozen=True)
class OptimConfig:
    lr: float = key(1e-6, "This is AdamW's learning rate, after any warm-up and before any decay", least=0)
    betas: tuple[float, ...] = key((0.9, 0.999), "These are the decay rates of AdamW's two moments", least=0, below=1)
    eps: float = key(1e-8, "AdamW adds this to the root of its second moment before it divides by that", above=0)
    weight_decay: float = key(0.01, "This is AdamW's weight decay. Norms and biases have none", least=0)
    clip_grad: float = key(1.0, "A gradient with a larger norm is scaled down to this. At 0 there is no limit", least=0)
    lr_warmup_steps: int = key(
        -1, "The learning rate rises for this many steps. At -1, `lr_warmup_steps_ratio` decides", least=-1
    )
    lr_warmup_steps_ratio: float = key(
        0.0, "The learning rate rises for this share of the run, unless `lr_warmup_steps` is set", least=0, most=1
    )
    lr_warmup_init: float = key(0.0, "The warm-up begins at this learning rate", least=0)
    lr_decay_style: str = key(
        "constant", "After the warm-up, the learning rate follows this schedule", among=("constant", "linear", "cosine")
    )
    lr_decay_steps: int | None = count(
        None, "The decay ends after this many steps, which include the warm-up", unset="the whole run"
    )
    min_lr: float = key(0.0, "The decay ends at this learning rate", least=0)
    override_optimizer_config: OptimizerOverrides = OptimizerOverrides()


@dataclass(frozen=True)
class TransformerOverrides:
    recompute_granularity: str | None = key(
        None,
        "The backward pass computes activations again, so that fewer are stored. `full` does so for whole layers",
        among=("full", "selective", "none"),
        unset=BY_THE_PLAN,
    )
    recompute_method: str | None = key(
        None,
        "Under `full`, `uniform` recomputes all layers in runs of `recompute_num_layers`, and `block` only that many "
        "layers of each stage",
        among=("uniform", "block"),
        unset="`uniform`",
    )
    recompute_num_layers: int | None = count(
        None, "This is the number of layers that `recompute_method` refers to", unset="1"
    )
    num_layers_in_first_pipeline_stage: int | None = count(
        None, "The first pipeline stage has this many layers, and the stages without such a key share the rest evenly"
    )
    num_layers_in_last_pipeline_stage: int | None = count(
        None, "The last pipeline stage has this many layers, and the stages without such a key share the rest evenly"
    )
    pipeline_model_parallel_layout: str | None = key(
        None, "This [writes out](placement.md#pipelines) the layers of each pipeline stage"
    )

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
    tensor_model_parallel_size: int = count(
        1, "Each layer's matrices are divided over this many devices of one node (TP)"
    )
    pipeline_model_parallel_size: int = count(
        1,
        "The layers are divided into this many stages (PP). The devices that TP, CP and PP leave hold further copies "
        "(DP)",
    )
    virtual_pipeline_model_parallel_size: int | None = count(
        None, "Each pipeline stage holds this many separate runs of layers, which shortens the time that stages wait"
    )
    expert_model_parallel_size: int = count(
        1, "Each layer's experts are dealt to this many devices (EP). TP never divides an expert"
    )
    context_parallel_size: int = count(
        1, "A micro-batch's tokens are divided over this many devices ([CP](long-sequences.md#context-parallelism))"
    )
    sequence_parallel: bool = key(
        True, "At TP above 1, the activations between layers are divided over the TP ranks too"
    )
    param_offload: bool | None = key(
        None, "The parameters move to the host while another role works", unset=BY_THE_PLAN
    )
    override_transformer_config: TransformerOverrides = TransformerOverrides()
    transformer_kwargs: dict[str, Any] = key(
        {},
        "Megatron's `TransformerConfig` gets these further options. Any other name under "
        "`override_transformer_config` lands here too",
    )
    full_determinism: bool = key(
        False, "On a GPU, gradients are added up in a fixed order, so that [training repeats](gpus.md#what-repeats)"
    )


@dataclass(frozen=True)
class TrainedMegatronConfig(MegatronConfig):
    use_distributed_optimizer: bool = key(True, "The optimizer's state is divided over the DP ranks")
    grad_offload: bool | None = key(None, "The gradients' memory is freed while another role works", unset=BY_THE_PLAN)
    optimizer_offload: bool | None = key(
        None, "The optimizer's state moves to the host while another role works", unset=BY_THE_PLAN
    )
    recompute_logits: bool | None = key(
        None, "The backward pass computes the head's logits again, so that they need not be stored", unset=BY_THE_PLAN
    )

    @property
    def keeps_logits(self) -> bool:
        return self.recompute_logits is False


@dataclass(frozen=True)
class TrainedConfig:
    optim: OptimConfig = OptimConfig()
    megatron: TrainedMegatronConfig = TrainedMegatronConfig()
    ppo_mini_batch_size: int | None = count(
        None,
        "Each update trains on this many prompts, with all their responses, or on this many examples. It has to "
        "divide `data.train_batch_size`",
    )
    ppo_epochs: int = count(1, "Each step passes over its batch this many times")
    shuffle: bool = key(False, "Each of those passes deals the prompts into mini-batches anew, at random")
    ppo_max_token_len_per_gpu: int | None = count(
        None,
        "A micro-batch has at most this many tokens on each rank of CP. A shared prefix counts once, and 1/32 more "
        "for each further row",
        unset=BY_THE_PLAN,
    )
    ppo_micro_batch_size_per_gpu: int | None = count(None, "A micro-batch also has at most this many responses")
    loss_agg_mode: str = key(
        "token-mean",
        "This says how the tokens' losses [become one number](algorithms.md#from-tokens-to-one-loss)",
        among=AGGREGATION_MODES,
    )
    loss_scale_factor: int | None = count(None, "Under `seq-mean-token-sum-norm`, the loss is also divided by this")
