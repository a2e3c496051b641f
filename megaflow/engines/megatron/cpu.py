"""Megatron-Core on a CPU: where its own modules ask for CUDA, they get the CPU.

Nothing here is global. Wrapping torch's factories for everyone would break `torch.device("meta")`, and with it the
loading of models in transformers.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from megaflow.internals.megatron import keep_random_state_on_cpu
from megaflow.internals.pytorch import disable_compiler

# Without a driver, flash_mla raises on import, and the others are slow to import or replace the CPU's optimizer.
_GPU_PACKAGES = ("flash_mla", "flashinfer", "flash_attn", "transformer_engine", "apex", "amp_C")


class _Overlay:
    """A module with some of its attributes replaced."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _IdleStream:
    """A CPU has finished its work when the call returns, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., "_IdleStream"]:
        return _IdleStream


class _TensorsPassForCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        result = func(*args, **kwargs or {})
        return result.replace("torch.", "torch.cuda.") if func is torch.Tensor.type and len(args) == 1 else result


def building(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Around Megatron's constructors, which move tensors with `.cuda()` and check their `.type()`."""
    return _TensorsPassForCuda() if device.type == "cpu" else contextlib.nullcontext()


def import_megatron() -> None:
    for package in _GPU_PACKAGES:
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    with warnings.catch_warnings(action="ignore"):  # each says that a GPU package is missing
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer  # noqa: F401
    from megatron.core import parallel_state
    from megatron.core.fusions import fused_embedding_wgrad
    from megatron.core.transformer.moe import token_dispatcher

    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: "cpu",
        current_stream=_IdleStream,
        Stream=_IdleStream,
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=lambda *args: None,
        is_current_stream_capturing=lambda: False,
        get_rng_state=torch.get_rng_state,
        manual_seed=torch.default_generator.manual_seed,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("zeros", "ones", "empty", "tensor")}
    overlay = _Overlay(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and module is not None and vars(module).get("torch") is torch:
            vars(module)["torch"] = overlay
    keep_random_state_on_cpu()
    fused_embedding_wgrad.can_accumulate_embedding_wgrad = lambda *tensors: True
    fused_embedding_wgrad.accumulate_embedding_wgrad = _add_to_tokens_rows
    _share_lone_groups(parallel_state)
    token_dispatcher.maybe_move_tensor_to_cpu = _already_on_cpu
    disable_compiler()  # Megatron's fusions would call a C++ compiler for each new length


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        return factory(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") == "cuda" else {}))

    return make


def _add_to_tokens_rows(tokens: torch.Tensor, gradient: torch.Tensor, total: torch.Tensor) -> None:
    """Add an embedding's gradient. Without its GPU kernel, Megatron would first make one for the whole vocabulary."""
    total.index_add_(0, tokens.flatten(), gradient.flatten(0, -2).to(total.dtype))


def _share_lone_groups(parallel_state: Any) -> None:
    """Let the groups of one rank share one gloo group.

    Each gloo group has a thread that polls even when idle, and most of Megatron's two dozen have a single rank.
    """
    create_group = parallel_state.create_group
    initialize = parallel_state.initialize_model_parallel
    lone: dict[int, Any] = {}

    def create_once(ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        if len(ranks) > 1:
            return create_group(ranks, *args, **kwargs)
        if ranks[0] not in lone:
            lone[ranks[0]] = create_group(ranks, *args, **kwargs)
        return lone[ranks[0]]

    def initialize_and_forget(*args: Any, **kwargs: Any) -> None:
        try:
            initialize(*args, **kwargs)
        finally:
            lone.clear()

    parallel_state.create_group = create_once
    parallel_state.initialize_model_parallel = initialize_and_forget


def _already_on_cpu(tensor: Any, as_numpy: bool = False, **kwargs: Any) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
