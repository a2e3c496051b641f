"""SGLang on a CPU, through its own hook registry. Its processes are forked, so they inherit all that is set here."""

import hashlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megaflow.cpu import SGLANG_PLATFORM
from megaflow.cpu.products import PackedWeights
from megaflow.internals.sglang import BIND_THREADS, COMPUTE_HEAD, INITIALIZE_THREADS, PREPARE_PROCESSES

ATTENTION_BACKEND = "megaflow_batched"
_PACKED = PackedWeights()


def prepare_sglang() -> None:
    """Call before anything else imports SGLang."""
    os.environ["SGLANG_PLATFORM"] = SGLANG_PLATFORM
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    os.environ.pop("SGLANG_USE_CPU_ENGINE", None)
    # SGLang imports these if it finds them. Without a driver the first fails, and the others only take seconds.
    for package in "megatron", "flashinfer", "cutlass":
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]

    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from megaflow.cpu.sglang_attention import BatchedDecode

    register_attention_backend(ATTENTION_BACKEND)(BatchedDecode)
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
        "layers.sampler.multinomial_with_seed": _sample_with_seed,
        # For speed alone.
        "model_loader.weight_utils.initialize_dummy_weights": _do_nothing,  # nothing is served before a sync
        "layers.quantization.unquant.UnquantizedLinearMethod.apply": _apply_linear,
        COMPUTE_HEAD: _apply_head,
    }
    for target, replacement in replacements.items():
        HookRegistry.register(f"sglang.srt.{target}", replacement, HookType.REPLACE)
    experts = "sglang.srt.layers.moe.fused_moe_native.moe_forward_native"
    HookRegistry.register(experts, _without_others_experts, HookType.AROUND)
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.flush_cache", _forgetting_packed, HookType.AROUND)
    HookRegistry.register("torch.get_device_module", _cpu_by_default, HookType.AROUND)
    HookRegistry.register(f"sglang.srt.{PREPARE_PROCESSES}", _then_fork, HookType.AROUND)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _apply_linear(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _PACKED.linear(x, layer.weight, bias)


def _apply_head(processor: Any, hidden: Tensor, head: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _PACKED.linear(hidden.to(torch.float32 if processor.use_fp32_lm_head else head.weight.dtype), head.weight)


def _forgetting_packed(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Drop the packed weights at each flush.

    Every change of weights ends in a flush, since the prefix cache goes stale in the same way.
    """
    _PACKED.forget()
    return original(*args, **kwargs)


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


def _sample_with_seed(log_probs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Gumbel-max sampling, with noise that depends on the request's seed and the token's position alone."""
    uniform = torch.empty_like(log_probs, dtype=torch.float32)
    generator = torch.Generator()
    for row, key in zip(uniform, zip(seeds.tolist(), positions.tolist(), strict=True), strict=True):
        generator.manual_seed(int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()))
        row.uniform_(generator=generator)
    return (log_probs - uniform.log_().neg_().log_()).argmax(1, keepdim=True)
