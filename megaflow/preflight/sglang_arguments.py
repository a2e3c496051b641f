"""The settings of a replica that are refused before it starts. Imports no SGLang."""

import importlib.metadata
import runpy
from collections.abc import Iterator
from typing import Any

from megaflow.config.schema.rollout import RolloutConfig
from megaflow.sampling.messages import LEAST_TEMPERATURE
from megaflow.sampling.settings import extra_arguments, unknown_layout_arguments

# Arguments that follow from megaflow's own keys, or that would change which rank is on which device.
_RESERVED = frozenset(
    "model_path dtype device load_format tp_size ep_size dp_size attn_dp_size pp_size nnodes node_rank base_gpu_id "
    "gpu_id_step dist_init_addr skip_tokenizer_init context_length random_seed mem_fraction_static "
    "max_running_requests enable_deterministic_inference enable_memory_saver".split()
)

# Words in the names of SGLang's arguments, and why those are refused. With most of these, SGLang would still report the
# model's own log-probs, so no gap would show it.
_CHANGE_THE_SAMPLES = {
    ("specul", "decoupled_spec", "uno_", "eagle", "replayssm_spec"): (
        "drafted tokens can be accepted more often than the model would sample them, and no draft model gets weights"
    ),
    ("watermark",): "a watermark favours some tokens over others",
    ("dllm",): "it samples by diffusion, and not token by token",
    ("preferred_sampling_params", "strict_thinking", "strip_thinking"): "it changes requests behind megaflow's keys",
    ("allow_auto_truncate",): "it cuts prompts and responses short without a word",
    ("forward_hooks", "custom_weight_loader", "lora_paths"): "it changes the model that samples",
    ("hisparse", "bounded_replay"): "it attends to only a part of the context",
    ("is_embedding", "enable_mis", "prefill_only", "encoder_only"): "the engine would then not sample",
}
# These are the user's choice where SGLang reads the model's files and nothing is trained.
_CHANGE_THE_POLICY = {
    ("quantization", "quantize", "modelopt", "rl_quant", "w4a4", "kt_"): "the weight sync writes only plain weights",
    ("kv_cache_dtype", "mamba_ssm_dtype", "int8_mamba", "stochastic_rounding", "quant_communications"): (
        "its rounding makes the sampler another policy than the one that is trained"
    ),
    ("hicache_storage", "lmcache", "flexkv", "external_linker"): (
        "that cache would keep old weights' keys through a sync"
    ),
}
_CHANGE_NOTHING = ("auto", "unquant")
_FULL_PRECISION = {"kv_cache_dtype": ("bf16", "bfloat16"), "mamba_ssm_dtype": ("float32",)}


def engine_faults(config: RolloutConfig, trains: bool = True) -> Iterator[str]:
    """Yield what is wrong with a replica's keys. `trains` says whether its samples are trained on."""
    if trains and config.temperature < LEAST_TEMPERATURE:
        yield f"rollout.temperature={config.temperature:g} should be at least {LEAST_TEMPERATURE} in training"
    if set(config.engine_kwargs) - {"sglang"} or not isinstance(config.engine_kwargs.get("sglang") or {}, dict):
        yield "rollout.engine_kwargs takes only SGLang's arguments, as rollout.engine_kwargs.sglang.NAME=VALUE"
        return
    for name, value in extra_arguments(config).items():
        key = f"rollout.engine_kwargs.sglang.{name}"
        if name in _RESERVED:
            yield f"{key} cannot be set: megaflow derives it from its own keys"
        elif name not in _sglang_argument_names():
            yield f"{key} is not an argument of SGLang"
        elif reason := _reason_against(name, value, _CHANGE_THE_SAMPLES):
            yield f"{key}={value} cannot be used: {reason}"
        elif trains and (reason := _reason_against(name, value, _CHANGE_THE_POLICY)):
            yield f"{key}={value} cannot be used in training: {reason}"
    if config.checkpoint_engine.backend == "direct" and (names := unknown_layout_arguments(config)):
        yield f"rollout.checkpoint_engine.backend=direct cannot follow SGLang's {names[0]}; use auto or full"


def _reason_against(name: str, value: Any, reasons: dict[tuple[str, ...], str]) -> str | None:
    if value is None or value is False or value in (*_CHANGE_NOTHING, *_FULL_PRECISION.get(name, ())):
        return None
    for words, reason in reasons.items():
        if any(f"_{word}" in f"_{name}" for word in words):
            return reason
    return None


def _sglang_argument_names() -> tuple[str, ...]:
    """Read the names from the one file that lists them, since importing SGLang takes many seconds."""
    file = importlib.metadata.distribution("sglang").locate_file("sglang/srt/arg_groups/field_order.py")
    return tuple(runpy.run_path(str(file))["POSITIONAL_FIELD_ORDER"])
