"""Build this rank's chunks of Megatron's GPT model."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megaflow.config.schema.megatron import MegatronConfig
from megaflow.engines.megatron.experts import ExpertLayer
from megaflow.engines.megatron.layers.attention import FusedSelfAttention, LatentAttention, PackedAttention
from megaflow.engines.megatron.layers.delta_net import DeltaNet
from megaflow.engines.megatron.layers.mlp import GeGLU, SwiGLU
from megaflow.engines.megatron.layers.norm import ResidualNorm, RMSNorm, add_output_norm
from megaflow.engines.megatron.on_gpu import show_deep_ep
from megaflow.engines.megatron.parameters import mapped_buffers
from megaflow.models.architecture import LayerSpec
from megaflow.models.spec import ModelSpec
from megaflow.weights.layout import TrainLayout
from megaflow.weights.shards import megatron_vocab

_OWN_MIXERS = {"latent": LatentAttention, "delta": DeltaNet}


def uses_transformer_engine(spec: ModelSpec, replays_routes: bool) -> bool:
    """Say whether its layers take the place of ours. Only ours can be given a token's experts, or adapters."""
    return HAVE_TE and spec.architecture.is_llama_like and not replays_routes and spec.lora is None


def transformer_config(
    spec: ModelSpec,
    layout: TrainLayout,
    config: MegatronConfig,
    dtype: torch.dtype,
    device: torch.device,
    with_te: bool,
) -> TransformerConfig:
    overrides = config.override_transformer_config
    on_gpu = device.type == "cuda"
    is_full_recompute = overrides.recompute_granularity == "full"
    experts = {
        "num_moe_experts": spec.experts,
        "moe_ffn_hidden_size": spec.expert_ffn,
        "moe_shared_expert_intermediate_size": spec.shared_ffn or None,
        "moe_router_topk": spec.experts_per_token,
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": with_te,
        "moe_permute_fusion": with_te,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": 1,
    }
    arguments = dict(
        num_layers=spec.layers,
        hidden_size=spec.hidden,
        ffn_hidden_size=spec.ffn or spec.expert_ffn,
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
        pipeline_model_parallel_layout=_written_pipeline(spec, layout),
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths insist on it, experts or not
        calculate_per_token_loss=True,  # gradients are summed, never averaged: the loss has its own global divisor
        recompute_granularity=None if overrides.recompute_granularity == "none" else overrides.recompute_granularity,
        recompute_method=overrides.recompute_method or ("uniform" if is_full_recompute else None),
        recompute_num_layers=overrides.recompute_num_layers or (1 if is_full_recompute else None),
        deterministic_mode=config.full_determinism,
        bias_activation_fusion=on_gpu,
        gradient_accumulation_fusion=True,
        batch_p2p_sync=False,  # a wait for the whole device after each message, against a race in old versions of torch
        **(experts if spec.experts else {}),
    )
    return TransformerConfig(**arguments | spec.megatron_options | config.transformer_kwargs)


def _written_pipeline(spec: ModelSpec, layout: TrainLayout) -> str | None:
    """Return the layout that the user wrote out, without any layer for multi-token prediction."""
    chunks = layout.chunk_layers(spec.layers) if layout.written_pipeline else None
    return f"E{'|'.join('t' * count for count in chunks)}L" if chunks else None


def build_chunks(spec: ModelSpec, config: TransformerConfig, device: torch.device, with_te: bool) -> list[GPTModel]:
    """Return one chunk for each virtual stage, with weights still to be loaded."""
    if config.moe_token_dispatcher_type == "flex":
        show_deep_ep()
    virtual = config.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(virtual) if virtual else [None]:
        first = get_transformer_layer_offset(config, stage)
        layers = spec.layer_specs[first : first + get_num_layers_to_build(config, stage)]
        chunk = GPTModel(
            config,
            TransformerBlockSubmodules([_layer_modules(spec, layer, config, with_te) for layer in layers], RMSNorm),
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
        if spec.tied and chunk.pre_process:
            # Our head adds its gradient straight to the total. So the embedding may too, as an untied one does.
            chunk.embedding.word_embeddings.weight.zero_out_wgrad = False
        _add_what_megatron_lacks(chunk, spec)
        for parameter in chunk.to(device, config.params_dtype).parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
            parameter.data.zero_()  # no file fills the vocabulary's padding
        for buffer in mapped_buffers(chunk).values():
            buffer.data = buffer.float()
        chunks.append(chunk)
    return chunks


def _layer_modules(spec: ModelSpec, layer: LayerSpec, config: TransformerConfig, with_te: bool) -> ModuleSpec:
    arguments = {
        "num_experts": config.num_moe_experts if layer.has_experts else None,
        "moe_grouped_gemm": config.moe_grouped_gemm,
        "qk_layernorm": config.qk_layernorm,
    }
    if with_te:
        modules = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**arguments)
    else:
        modules = gpt_layer_specs.get_gpt_layer_local_spec(**arguments, normalization="RMSNorm")
        _put_in_own_modules(modules.submodules, spec, layer, config)
    if layer.mixer == "attention":
        modules.submodules.self_attention.submodules.core_attention = partial(PackedAttention, spec)
    else:
        modules.submodules.self_attention = ModuleSpec(_OWN_MIXERS[layer.mixer], params={"spec": spec})
    return modules


def _put_in_own_modules(parts: Any, spec: ModelSpec, layer: LayerSpec, config: TransformerConfig) -> None:
    parts.input_layernorm = parts.pre_mlp_layernorm = ResidualNorm
    parts.self_attention.module = FusedSelfAttention
    if config.qk_layernorm:
        parts.self_attention.submodules.q_layernorm = parts.self_attention.submodules.k_layernorm = RMSNorm
    if layer.has_experts:
        parts.mlp = partial(ExpertLayer, spec)
    else:
        mlp = GeGLU if spec.activation == "gelu" else SwiGLU
        parts.mlp = partial(mlp.as_mlp_submodule, **parts.mlp.keywords)


def _add_what_megatron_lacks(chunk: GPTModel, spec: ModelSpec) -> None:
    if spec.embedding_scale != 1 and chunk.pre_process:
        scale = torch.tensor(spec.embedding_scale, dtype=chunk.config.params_dtype).item()  # rounded as in transformers
        chunk.embedding.register_forward_hook(lambda module, inputs, embedded: embedded * scale)
    if spec.has_output_norms:
        for layer in chunk.decoder.layers:
            add_output_norm(layer.self_attention, chunk.config)
            add_output_norm(layer.mlp, chunk.config)
