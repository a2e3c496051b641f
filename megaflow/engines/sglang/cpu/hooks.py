"""SGLang on a CPU, through its own hook registry. Its processes are forked, so they inherit all that is set here."""

import hashlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megaflow.engines.sglang.cpu import SGLANG_PLATFORM
from megaflow.internals.sglang import (
    BIND_THREADS,
    INITIALIZE_THREADS,
    PREPARE_PROCESSES,
    allow_dp_attention_on_cpu,
)

ATTENTION_BACKEND = "megaflow_batched"
_WITH_DELTA_NET = ("qwen3_5", "qwen3_5_text", "qwen3_next")
_WITH_LATENT_ATTENTION = ("deepseek_v2", "glm4_moe_lite")


def prepare_sglang() -> None:
    """Call before anything else imports SGLang."""
    os.environ["SGLANG_PLATFORM"] = SGLANG_PLATFORM
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    os.environ["SGLANG_ENABLE_TORCH_INFERENCE_MODE"] = "1"  # each of the many small operations costs less
    os.environ.pop("SGLANG_USE_CPU_ENGINE", None)
    # SGLang imports these if it finds them. Without a driver the first fails, and the others only take seconds.
    for package in "megatron", "flashinfer", "cutlass":
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]

    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from megaflow.engines.sglang.cpu.attention import BatchedAttention

    allow_dp_attention_on_cpu()
    register_attention_backend(ATTENTION_BACKEND)(BatchedAttention)
    choices.add_attention_backend_choices([ATTENTION_BACKEND])
    choices.add_deterministic_attention_backend_choices([ATTENTION_BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([ATTENTION_BACKEND])

    replacements: dict[str, Callable[..., Any]] = {
        # It would pad heads and the MLP to suit TP. Without that, shards have the shapes that they have on a GPU.
        "configs.update_config.adjust_config_with_unaligned_cpu_tp": lambda config, *args, **kwargs: config,
        # These pin each rank to a NUMA node of its own, and load kernels that only the AMX build has.
        BIND_THREADS: _do_nothing,
        INITIALIZE_THREADS: _do_nothing,
        # Deterministic inference is written in Triton.
        "batch_invariant_ops.enable_batch_invariant_mode": _do_nothing,
        "layers.sampler.multinomial_with_seed": sample_with_seed,
        "layers.rotary_embedding.factory.get_rope_cpu": _any_rope,  # it knows only DeepSeek's YaRN
        "model_loader.weight_utils.initialize_dummy_weights": _do_nothing,  # nothing is served before a sync
    }
    for target, replacement in replacements.items():
        HookRegistry.register(f"sglang.srt.{target}", replacement, HookType.REPLACE)
    wrappers: dict[str, Callable[..., Any]] = {
        "layers.moe.fused_moe_native.moe_forward_native": _without_others_experts,
        PREPARE_PROCESSES: _then_fork,
    }
    for target, wrapper in wrappers.items():
        HookRegistry.register(f"sglang.srt.{target}", wrapper, HookType.AROUND)
    HookRegistry.register("torch.get_device_module", _cpu_by_default, HookType.AROUND)


def prepare_model(module: str) -> None:
    """Add what the classes in one of SGLang's modules of models need. Call it before the engine starts."""
    if module in _WITH_DELTA_NET:
        _prepare_delta_net()
    if module in _WITH_LATENT_ATTENTION:
        from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

        # Its choice for a prefill without a prefix would read keys that the cache holds only as latents.
        handlers.AttentionBackendRegistry.register(ATTENTION_BACKEND, lambda *_: handlers.AttnForwardMethod.MLA)


def share_the_lone_group() -> None:
    """In a replica of one rank, let all of SGLang's groups be the default one. Call it in the scheduler.

    Each gloo group has a thread that polls even when idle, which takes a core from the products.
    """
    new_group = dist.new_group

    def default_if_alone(*args: Any, **kwargs: Any) -> Any:
        return dist.group.WORLD if dist.get_world_size() == 1 else new_group(*args, **kwargs)

    dist.new_group = default_if_alone


@cache
def _prepare_delta_net() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from megaflow.engines.sglang.cpu.delta_net import REPLACEMENTS

    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = "float32"  # the default is bf16, whatever the model's type
    for target, replacement in REPLACEMENTS.items():
        HookRegistry.register(f"sglang.{target}", replacement, HookType.REPLACE)
    HookRegistry.apply_hooks()  # SGLang does so only for the first engine of a process


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _any_rope(*arguments: Any) -> Any:
    from sglang.srt.layers.rotary_embedding.factory import get_rope

    *settings, _device = arguments
    return get_rope(*settings)


def _cpu_by_default(original: Callable[..., Any], device: Any = None) -> Any:
    return original(device or "cpu")


def _without_others_experts(
    original: Callable[..., Tensor], layer: Any, x: Tensor, routing: Any, config: Any
) -> Tensor:
    """Under expert parallelism another rank's expert has the id -1, which only the GPU kernels know to skip."""
    weights, ids, logits = routing
    tokens, choices = (ids >= 0).nonzero(as_tuple=True)
    if not len(tokens):
        return torch.zeros_like(x)
    one_each = weights[tokens, choices, None], ids[tokens, choices, None], logits
    return torch.zeros_like(x).index_add_(0, tokens, original(layer, x[tokens], one_each, config))


def _then_fork(original: Callable[..., None], *args: Any) -> None:
    """SGLang spawns because CUDA cannot be forked. On a CPU, that only repeats its long import in each process."""
    original(*args)
    multiprocessing.set_start_method("fork", force=True)


def sample_with_seed(log_probs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Return a column of tokens. A row's draw depends on its log-probs, its seed and its position alone.

    The largest probability over its exponential noise wins. Unlike a search in a cumulative sum, that is seldom changed
    by the rounding that differs between layouts.
    """
    uniform = torch.empty(log_probs.shape, dtype=torch.float32)
    generator = torch.Generator()
    for row, key in zip(uniform, zip(seeds.tolist(), positions.tolist(), strict=True), strict=True):
        generator.manual_seed(int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()))
        row.uniform_(generator=generator)
    # Infinite noise would make the only possible token tie with the impossible ones.
    noise = -uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log()
    return (log_probs.float().exp() / noise).argmax(1, keepdim=True)
