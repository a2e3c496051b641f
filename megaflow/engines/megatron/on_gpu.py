"""Import Megatron where there is a GPU, without packages that it does not need, and set up the process for it."""

import importlib
import sys
import warnings

import torch

# These come with SGLang. They are slow to import, and DeepEP's import asserts things about the host.
_UNUSED_PACKAGES = ("deep_ep", "flash_mla", "flashinfer")


def import_megatron() -> None:
    for package in _UNUSED_PACKAGES:
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    with warnings.catch_warnings(action="ignore"):  # each says that Transformer Engine or apex is missing
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer  # noqa: F401
    from megatron.core.extensions.transformer_engine import HAVE_TE

    if not HAVE_TE:  # what Megatron would still compile is then too small to be worth the wait
        torch.compiler.set_stance("force_eager")


def set_determinism(is_on: bool) -> None:
    """Choose whether this process's CUDA operators add up in a fixed order, in place of with atomic additions.

    Megatron's own `deterministic_mode` does not reach FlashAttention's backward pass or the gradient of `index_select`.
    """
    if is_on == torch.are_deterministic_algorithms_enabled():  # the call would import the compiler, for nothing
        return
    torch.use_deterministic_algorithms(is_on)
    # The mode would also fill every new tensor with NaN, which only costs time here.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def show_deep_ep() -> None:
    """Let Megatron see DeepEP after all, for a config that asks for it."""
    from megatron.core.transformer.moe import fused_a2a, router, token_dispatcher

    if sys.modules.get("deep_ep", True) is not None:
        return
    del sys.modules["deep_ep"]
    # The names that are off or None for want of DeepEP, which two other modules have copied.
    absent = [name for name, value in vars(fused_a2a).items() if not value and not name.startswith("_")]
    importlib.reload(fused_a2a)
    for module in router, token_dispatcher:
        vars(module).update({name: getattr(fused_a2a, name) for name in absent if hasattr(module, name)})
