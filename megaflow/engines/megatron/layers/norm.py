"""RMS norms."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from megaflow.engines.megatron.kernels.norm import rms_norm, rms_norm_and_residual


class RMSNorm(torch.nn.Module):
    """Megatron's own norm without Transformer Engine refuses sequence parallelism."""

    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.is_centred = config.layernorm_zero_centered_gamma
        weight: Any = torch.nn.Parameter(torch.empty(hidden_size))
        weight.sequence_parallel = config.sequence_parallel  # has Megatron sum its gradient over TP
        self.weight = weight

    def gain(self) -> Tensor:
        return self.weight.float() + 1 if self.is_centred else self.weight

    def forward(self, hidden: Tensor) -> Any:
        return rms_norm(hidden, self.gain(), self.eps)


class ResidualNorm(RMSNorm):
    """The norm before a mixer or an MLP. It also hands on the residual, so that it can add up their gradients."""

    returns_residual = True

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return rms_norm_and_residual(hidden, self.gain(), self.eps)


class _OutputNorm(RMSNorm):
    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple[Any, ...], metadata: dict[str, Any]) -> Any:
        """Say that all TP ranks hold the same weight. Megatron's MLP would let each claim to be the only one."""
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            sharded_offsets=sharded_offsets,
            tp_group=parallel_state.get_tensor_model_parallel_group(),
            dp_cp_group=metadata["dp_cp_group"],
        )


def add_output_norm(module: torch.nn.Module, config: TransformerConfig) -> None:
    """Norm what a mixer or an MLP returns, before the layer adds it to the residual."""
    norm = _OutputNorm(config, config.hidden_size, config.layernorm_epsilon)
    module.output_norm = norm
    module.register_forward_hook(lambda module, inputs, output_and_bias: (norm(output_and_bias[0]), None))
