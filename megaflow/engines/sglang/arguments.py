"""SGLang's arguments for a replica, the changes to its model's config, and its parameters for a request."""

import json
import math
from typing import Any

import torch

from megaflow.config.schema.rollout import RolloutConfig
from megaflow.engines.sglang.stop_strings import STOP_PARAMETER
from megaflow.models.architecture import Architecture
from megaflow.models.blocks import SIGMOID_SETTINGS
from megaflow.models.spec import ModelSpec
from megaflow.sampling.messages import Sampling
from megaflow.sampling.settings import FP32_HEAD, EngineSettings, extra_arguments
from megaflow.weights.layout import attention_interval, leading_dense_layers
from megaflow.weights.link import peer_timeout

WINDOWS = "megaflow_windows"  # for each layer, the tokens that a query sees, or None
LATENT_NORM_EPS = "megaflow_latent_norm_eps"
_CPU_CACHE_BYTES = 2 << 30
# SGLang keeps a few positions of its context back.
CONTEXT_MARGIN = 8
_OVERRIDES = "json_model_override_args"
_STATES_A_REQUEST = 4  # SGLang reserves three, and the fourth holds a prefix


def architecture_name(architecture: Architecture, device_type: str) -> str:
    """Return the name from which SGLang chooses the model's class and its defaults."""
    name = architecture.sglang_class.partition(":")[2]
    # Under its own name, gpt-oss accepts only a fixed list of attention backends, none of which runs on a plain CPU.
    return f"{name}OnCpu" if device_type == "cpu" and name == "GptOssForCausalLM" else name


def config_overrides(spec: ModelSpec, device_type: str, context: int) -> dict[str, Any]:
    """`context` is the longest sequence. A window that none can outgrow is left out."""
    windows = [layer.window for layer in spec.layer_specs]
    overrides: dict[str, Any] = {
        "architectures": [architecture_name(spec.architecture, device_type)],
        "language_model_only": True,
        "tie_word_embeddings": spec.tied,
        WINDOWS: [window if window and window < context else None for window in windows],
    }
    if spec.routing.is_sigmoid:  # transformers does not always write these
        overrides |= SIGMOID_SETTINGS | {"first_k_dense_replace": leading_dense_layers(spec)}
    if spec.latent:
        overrides[LATENT_NORM_EPS] = spec.latent.norm_eps
    if spec.delta:
        hybrid = _hybrid_settings(spec)
        overrides |= {"text_config": hybrid} if spec.architecture.sglang_class.endswith("Generation") else hybrid
    return overrides


def _hybrid_settings(spec: ModelSpec) -> dict[str, Any]:
    """Return what SGLang's hybrid models read in the place of `layer_types` and `rope_parameters`."""
    rope = spec.layer_specs[0].rope
    return {
        "full_attention_interval": attention_interval(spec),
        "rope_theta": rope.theta,
        "partial_rotary_factor": 2 * len(rope.frequencies) / spec.head_size,
    }


def server_arguments(settings: EngineSettings) -> dict[str, Any]:
    """Return the arguments of SGLang's engine, with the user's `engine_kwargs` over ours."""
    config = settings.config
    spec = settings.model.spec
    context = settings.max_length + CONTEXT_MARGIN
    dp = config.data_parallel_size
    requests = min(math.ceil(config.max_num_seqs / dp), settings.max_requests)  # of one DP group
    # The driver has its own deadline, and can tell a hang from a kernel that is being compiled.
    timeout_s = math.ceil(peer_timeout().total_seconds())
    arguments = {
        "model_path": str(settings.model.folder),
        "load_format": "auto" if settings.reads_weights else "dummy",
        "dtype": str(settings.dtype).removeprefix("torch."),
        "device": settings.device_type,
        "tp_size": config.replica_size,
        "ep_size": config.expert_parallel_size,
        "skip_tokenizer_init": True,
        "context_length": context,
        "mem_fraction_static": config.gpu_memory_utilization / config.replicas_per_device,
        "max_running_requests": requests * dp,
        "enable_deterministic_inference": config.deterministic,
        "sleep_on_idle": True,
        "log_level": "warning",
        "watchdog_timeout": timeout_s,
        "dist_timeout": timeout_s,
        FP32_HEAD: True,  # as in the trainer: rounding the logits to bf16 would widen the log-prob gap
    }
    if dp > 1:
        arguments |= {"attn_dp_size": dp, "enable_dp_lm_head": True}
    if spec.shared_ffn:  # on a GPU it would become one more routed expert, which changes the parameters' shapes
        arguments["disable_shared_experts_fusion"] = True
    if spec.has_sinks:  # one cache for all layers, as other families with windows have
        arguments["disable_hybrid_swa_memory"] = True
    overrides = config_overrides(spec, settings.device_type, context)
    if spec.quantization and not settings.reads_weights:  # the trainer sends plain weights
        arguments["quantization"] = "unquant"
        overrides["quantization_config"] = None
    if settings.device_type == "cuda":
        arguments |= _gpu_arguments(settings, requests)
    else:
        arguments |= _cpu_arguments(settings, requests, context)
    return arguments | extra_arguments(config) | {_OVERRIDES: json.dumps(overrides | _own_overrides(config))}


def _gpu_arguments(settings: EngineSettings, requests: int) -> dict[str, Any]:
    config = settings.config
    spec = settings.model.spec
    arguments: dict[str, Any] = {
        "enable_memory_saver": bool(config.free_cache_engine),
        "cuda_graph_max_bs_decode": min(settings.requests_at_once, requests),
    }
    if config.enable_rollout_routing_replay and config.data_parallel_size > 1:
        # After a graph for prefill, SGLang would look for a DP group's routes where a decode step leaves them.
        arguments["disable_prefill_cuda_graph"] = True
    is_quantized = spec.quantization and settings.reads_weights
    if config.free_cache_engine and not settings.drops_weights:
        arguments["enable_weights_cpu_backup"] = True
    if spec.experts and not is_quantized:  # other runners reorder the experts' weights
        arguments["moe_runner_backend"] = "triton"
    return arguments


def _cpu_arguments(settings: EngineSettings, requests: int, context: int) -> dict[str, Any]:
    """Size the caches, of which SGLang would otherwise make a share of the host's memory."""
    spec = settings.model.spec
    recurrent = spec.recurrent_layers
    room = _CPU_CACHE_BYTES // settings.config.replicas_per_device
    if recurrent:
        room //= 2
    cached = spec.latent.cached_size if spec.latent else 2 * spec.key_value_size
    token_bytes = (spec.layers - recurrent) * cached * settings.dtype.itemsize
    tokens = max(min(requests * context, room // token_bytes), 2 * context, 1024)
    arguments: dict[str, Any] = {"max_total_tokens": tokens}
    if spec.delta:
        state_bytes = recurrent * spec.delta.state_size * torch.float32.itemsize
        states = max(min(_STATES_A_REQUEST * requests, room // state_bytes), 2 * _STATES_A_REQUEST)
        arguments["max_mamba_cache_size"] = states * settings.config.data_parallel_size
        arguments["disable_overlap_schedule"] = True  # its way of keeping states for that needs Triton
    return arguments


def sampling_parameters(settings: EngineSettings, sampling: Sampling, seed: int | None = None) -> dict[str, Any]:
    """Spell out every sampling parameter, so that no generation_config.json can make samples off-policy."""
    stop_strings = {"custom_params": {STOP_PARAMETER: list(sampling.stop)}} if sampling.stop else {}
    return stop_strings | {
        "max_new_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "sampling_seed": seed,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "stream_interval": sampling.max_tokens + 1,  # only whole responses are wanted
        "stop_token_ids": [*settings.stop_tokens, *sampling.stop_tokens],
    }


def _own_overrides(config: RolloutConfig) -> dict[str, Any]:
    """Return the user's changes to config.json, which may be written as a mapping or as JSON."""
    overrides = extra_arguments(config).get(_OVERRIDES) or {}
    return dict(json.loads(overrides) if isinstance(overrides, str) else overrides)
