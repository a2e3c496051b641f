"""Megatron's DDP and optimizer, set up for losses that carry their own divisor."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megaflow.config.schema.megatron import OptimConfig
from megaflow.internals.megatron import shard_start
from megaflow.internals.pytorch import scale_all

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Shard(NamedTuple):
    """This rank's run of a flattened parameter, with flat views of its optimizer state."""

    start: int
    length: int
    state: dict[str, Tensor]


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
        self._is_distributed = distributed
        self.updates = 0
        for adam in self.adams():
            for group in adam.param_groups:
                group["weight_decay"] = config.weight_decay * group["wd_mult"]  # none for norms and biases
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True

    def adams(self) -> list[Any]:
        """Return the inner optimizers: one for dense parameters and one for experts, where this rank has them."""
        return [part.optimizer for part in self.megatron.chained_optimizers if part.optimizer is not None]

    def zero_grad(self) -> None:
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()

    def step(self, lr: float) -> float:
        """Update, and return the gradient's norm before clipping. If that is not finite, nothing is updated."""
        self.megatron.prepare_grads()
        norm = self._gradient_norm()
        if math.isfinite(norm):
            grads = [parameter.grad for parameter in self._masters() if parameter.grad is not None]
            if grads and 0 < self._clip < norm + 1e-6:
                scale_all(grads, self._clip / (norm + 1e-6))
            for group in self.megatron.param_groups:
                group["lr"] = lr
            self.megatron.step_with_ready_grads()
            self.updates += 1
        self.megatron.zero_grad()
        return norm

    def _gradient_norm(self) -> float:
        """Return the gradient's norm.

        Without Transformer Engine, Megatron's own norm waits for the device once for each parameter.
        """
        device = next(self.wrapped[0].parameters()).device
        total = torch.zeros((), device=device)
        for part in self.megatron.chained_optimizers:
            square = torch.zeros((), device=device)
            gradients = part.get_grads_for_grad_norm()
            if gradients:
                square += torch.nn.utils.get_total_norm(gradients).square()
            dist.all_reduce(square, group=part.get_grad_stats_parallel_group())
            total += square
        return math.sqrt(total.item())

    def resume_at(self, updates: int) -> None:
        """Set Adam's count of steps, and make whatever state it has not made yet."""
        self.updates = updates
        for adam in self.adams():
            for group in adam.param_groups:
                for master in group["params"]:
                    state = adam.state[master]
                    state.update({name: torch.zeros_like(master) for name in _MOMENTS if name not in state})
                    if isinstance(adam, torch.optim.AdamW):
                        state["step"] = torch.tensor(float(updates), device=master.device)
                if not isinstance(adam, torch.optim.AdamW):  # Transformer Engine's and apex's count by group
                    group["step"] = updates

    def shards(self) -> Iterator[tuple[dist.ProcessGroup, list[Tensor], dict[Tensor, Shard]]]:
        """Yield, for dense parameters and then for experts, the ranks with copies, the parameters, and what is here."""
        if not self.updates:
            self.resume_at(0)
        here = {}
        for part in (part for part in self.megatron.chained_optimizers if part.optimizer is not None):
            for parameter, master, start in self._runs(part):
                state = {name: part.optimizer.state[master][name].view(-1) for name in _MOMENTS}
                if parameter.dtype != master.dtype:
                    state["param"] = master.detach().view(-1)
                here[parameter] = Shard(start, master.numel(), state)
        everything = [parameter for chunk in self.wrapped for parameter in chunk.parameters()]
        groups = {
            True: parallel_state.get_data_parallel_group(),
            False: parallel_state.get_expert_data_parallel_group(),
        }
        for is_dense, group in groups.items():
            parameters = [parameter for parameter in everything if getattr(parameter, "allreduce", True) == is_dense]
            yield group, parameters, {parameter: here[parameter] for parameter in parameters if parameter in here}

    def _runs(self, part: Any) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yield each parameter that `part` updates, its fp32 master, and the element at which that starts."""
        if self._is_distributed:
            for parameter, (group, index) in part.model_param_group_index_map.items():
                start = shard_start(part, parameter)
                yield parameter, part.optimizer.param_groups[group]["params"][index], start
        else:
            masters = set(part.get_parameters())
            for parameter in (parameter for chunk in self.wrapped for parameter in chunk.parameters()):
                if (master := getattr(parameter, "main_param", parameter)) in masters:
                    yield parameter, master, 0

    def gradient_buffers(self) -> list[Tensor]:
        return [b.grad_data for chunk in self.wrapped for b in chunk.buffers + chunk.expert_parallel_buffers]

    def state_tensors(self) -> list[Tensor]:
        """Return the master weights and Adam's moments."""
        moments = [t for adam in self.adams() for state in adam.state.values() for t in state.values()]
        return [*self._masters(), *(tensor for tensor in moments if torch.is_tensor(tensor) and tensor.ndim)]

    def _masters(self) -> Iterator[Tensor]:
        return (parameter for adam in self.adams() for group in adam.param_groups for parameter in group["params"])


def _finalize_without_dividing(chunks: list[Any], num_tokens: Tensor | None, **kwargs: Any) -> None:
    finalize_model_grads(chunks, None, **kwargs)
