"""All the private names of Megatron-Core that megaflow uses. Each is imported late, once Megatron has been prepared."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def keep_random_state_on_cpu() -> None:
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)


def supply_weight_gradient_kernel(kernel: Callable[[Tensor, Tensor, Tensor], None]) -> None:
    """Let Megatron add weights' gradients straight into fp32 with this kernel, unless it has apex's."""
    from megatron.core.tensor_parallel import layers

    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=kernel)
        layers._grad_accum_fusion_available = True


def shard_start(optimizer: Any, parameter: Tensor) -> int:
    """Return the first element of a parameter that this rank's distributed optimizer updates."""
    return optimizer._get_model_param_range_map(parameter)["param"].start


def entries_to_write(entries: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the pieces of a sharded state dict that this rank writes, by their keys in the checkpoint."""
    from megatron.core.dist_checkpointing.strategies import torch as strategies

    own, _, _ = strategies._replace_state_dict_keys_with_sharded_keys(entries, keep_only_main_replica=True)
    return own
