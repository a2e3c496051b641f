"""Build this rank's chunks of Megatron's GPT model."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from torch import Tensor

from megaflow.config.schema.megatron import MegatronConfig
from megaflow.engines.megatron.attention import PackedAttention
from megaflow.engines.megatron.experts import ExpertLayer
from megaflow.engines.megatron.kernels.norm import rms_norm
from megaflow.engines.megatron.kernels.swiglu import swiglu
from megaflow.engines.megatron.on_gpu import show_deep_ep
from megaflow.models.spec import ModelSpec
from megaflow.weights.layout import TrainLayout
from megaflow.weights.shards import megatron_vocab


def transformer_config(
    spec: ModelSpec, layout: TrainLayout, config: MegatronConfig, dtype: torch.dtype, device: torch.device
) -> TransformerConfig:
    overrides = config.override_transformer_config
    on_gpu = device.type == "cuda"
    is_full_recompute = overrides.recompute_granularity == "full"
    experts = {
        "num_moe_experts": spec.experts,
        "moe_ffn_hidden_size": spec.ffn,
        "moe_router_topk": spec.experts_per_token,
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": HAVE_TE,
        "moe_permute_fusion": HAVE_TE,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": 1,
    }
    arguments = dict(
        num_layers=spec.layers,
        hidden_size=spec.hidden,
        ffn_hidden_size=spec.ffn,
        num_attention_heads=spec.heads,
        num_query_groups=spec.kv_heads,
        kv_channels=spec.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=spec.norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        use_cpu_initialization=not on_gpu,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=config.sequence_parallel and layout.tp > 1,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        num_layers_in_first_pipeline_stage=layout.first_stage_layers,
        num_layers_in_last_pipeline_stage=layout.last_stage_layers,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths insist on it, experts or not
        calculate_per_token_loss=True,  # gradients are summed, never averaged: the loss has its own global divisor
        recompute_granularity=overrides.recompute_granularity,
        recompute_method=overrides.recompute_method or ("uniform" if is_full_recompute else None),
        recompute_num_layers=overrides.recompute_num_layers or (1 if is_full_recompute else None),
        bias_activation_fusion=on_gpu,
        gradient_accumulation_fusion=on_gpu,
        batch_p2p_sync=False,  # a wait for the whole device after each message, against a race in old versions of torch
        **(experts if spec.experts else {}),
    )
    return TransformerConfig(**arguments | spec.architecture.megatron_options | config.transformer_kwargs)


def build_chunks(spec: ModelSpec, config: TransformerConfig, device: torch.device) -> list[GPTModel]:
    """Return one chunk for each virtual stage, with weights still to be loaded."""
    if config.moe_token_dispatcher_type == "flex":
        show_deep_ep()
    virtual = config.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(virtual) if virtual else [None]:
        chunk = GPTModel(
            config,
            TransformerBlockSubmodules([_layer_spec(config)] * get_num_layers_to_build(config, stage), _RMSNorm),
            megatron_vocab(spec, config.tensor_model_parallel_size),
            spec.max_length,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=spec.tied,
            position_embedding_type="none",  # PackedAttention rotates, since positions restart within a pack
            vp_stage=stage,
        )
        if spec.head == "value" and chunk.post_process:
            chunk.output_layer = None
            chunk.value_head = torch.nn.Linear(spec.hidden, spec.outputs, bias=False)
        for parameter in chunk.to(device, config.params_dtype).parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
            parameter.data.zero_()  # no file fills the vocabulary's padding
        chunks.append(chunk)
    return chunks


def _layer_spec(config: TransformerConfig) -> Any:
    arguments = {
        "num_experts": config.num_moe_experts,
        "moe_grouped_gemm": config.moe_grouped_gemm,
        "qk_layernorm": config.qk_layernorm,
    }
    if HAVE_TE:
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**arguments)
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(**arguments, normalization="RMSNorm")
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = _RMSNorm
        if config.num_moe_experts:
            layer.submodules.mlp = ExpertLayer
        else:
            layer.submodules.mlp = partial(_GatedMLP.as_mlp_submodule, **layer.submodules.mlp.keywords)
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    if config.qk_layernorm and not HAVE_TE:
        attention.q_layernorm = attention.k_layernorm = _RMSNorm
    return layer


class _GatedMLP(MLP):
    """Megatron's own fuses its activation through `torch.compile`, which costs the host more and compiles anew."""

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        both, _ = self.linear_fc1(hidden)
        return self.linear_fc2(swiglu(both))


class _RMSNorm(torch.nn.Module):
    """Megatron's own norm without Transformer Engine refuses sequence parallelism."""

    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        weight: Any = torch.nn.Parameter(torch.empty(hidden_size))
        weight.sequence_parallel = config.sequence_parallel  # has Megatron sum its gradient over TP
        self.weight = weight

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)
