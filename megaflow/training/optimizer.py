"""Megatron's DDP and optimizer, set up for losses that carry their own divisor."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megaflow.config.schema import OptimConfig


class Optimizer:
    """The chunks must hold their loaded weights already: the fp32 master copies are taken from them here."""

    def __init__(self, chunks: list[Any], config: OptimConfig, distributed: bool, overlap: bool) -> None:
        transformer: TransformerConfig = chunks[0].config
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed, grad_reduce_in_fp32=True, overlap_grad_reduce=overlap
        )
        self.wrapped = [DistributedDataParallel(transformer, ddp, chunk) for chunk in chunks]
        transformer.finalize_model_grads_func = _finalize_without_dividing
        if overlap:
            no_sync = [chunk.no_sync for chunk in self.wrapped]
            transformer.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        self.megatron = get_megatron_optimizer(
            OptimizerConfig(
                lr=config.lr,
                weight_decay=config.weight_decay,
                adam_beta1=config.betas[0],
                adam_beta2=config.betas[1],
                adam_eps=config.eps,
                clip_grad=config.clip_grad,
                bf16=transformer.bf16,
                params_dtype=transformer.params_dtype,
                use_distributed_optimizer=distributed,
            ),
            self.wrapped,
        )
        self._clip = config.clip_grad
        for adam in self.adams():
            for group in adam.param_groups:
                group["weight_decay"] = config.weight_decay * group["wd_mult"]  # none for norms and biases
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True

    def adams(self) -> list[Any]:
        """The inner optimizers: one for dense parameters and one for experts, where this rank has them."""
        return [part.optimizer for part in self.megatron.chained_optimizers if part.optimizer is not None]

    def zero_grad(self) -> None:
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()

    def step(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing is updated."""
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm())
        if math.isfinite(norm):
            grads = [parameter.grad for parameter in self._masters() if parameter.grad is not None]
            if grads and 0 < self._clip < norm + 1e-6:
                torch._foreach_mul_(grads, self._clip / (norm + 1e-6))
            for group in self.megatron.param_groups:
                group["lr"] = lr
            self.megatron.step_with_ready_grads()
        self.megatron.zero_grad()
        return norm

    def gradient_buffers(self) -> list[Tensor]:
        return [b.grad_data for chunk in self.wrapped for b in chunk.buffers + chunk.expert_parallel_buffers]

    def state_tensors(self) -> list[Tensor]:
        """The master weights and Adam's moments."""
        moments = [t for adam in self.adams() for state in adam.state.values() for t in state.values()]
        return [*self._masters(), *(tensor for tensor in moments if torch.is_tensor(tensor) and tensor.ndim)]

    def _masters(self) -> Iterator[Tensor]:
        return (parameter for adam in self.adams() for group in adam.param_groups for parameter in group["params"])


def _finalize_without_dividing(chunks: list[Any], num_tokens: Tensor | None, **kwargs: Any) -> None:
    finalize_model_grads(chunks, None, **kwargs)
