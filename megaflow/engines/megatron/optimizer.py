"""Megatron's DDP and optimizer, set up for losses that carry their own divisor."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megaflow.config.schema.megatron import OptimConfig, OptimizerOverrides
from megaflow.engines.megatron.offload import Offload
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
        self._device = next(chunks[0].parameters()).device
        placement = _state_options(config.override_optimizer_config, self._device)
        distributed = distributed or bool(placement)  # Megatron has those options only in its distributed optimizer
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
                **placement,
            ),
            self.wrapped,
        )
        self._transformer = transformer
        self._overlap = overlap
        self.is_accumulating = False  # while it is, each rank has gradients of its own, which `step` adds up
        self._clip = config.clip_grad
        self._is_distributed = distributed
        self.updates = 0
        self.state = Offload()  # it may still be on its way back, so whatever reads or writes it calls `finish`
        for adam in self._outer_adams():
            for group in adam.param_groups:
                group["weight_decay"] = config.weight_decay * group["wd_mult"]  # none for norms and biases
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True

    def _outer_adams(self) -> list[Any]:
        """Return one optimizer for dense parameters and one for experts, where this rank has them."""
        return [part.optimizer for part in self.megatron.chained_optimizers if part.optimizer is not None]

    def adams(self) -> list[Any]:
        """Return the optimizers that hold the state. A hybrid one has some on the host and one on the device."""
        return [adam for outer in self._outer_adams() for adam in getattr(outer, "sub_optimizers", [outer])]

    def zero_grad(self) -> None:
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Keep backward passes from adding up gradients over ranks, which would count the earlier passes' again."""
        if not self.is_accumulating:
            self.zero_grad()
            self.is_accumulating = True
        transformer = self._transformer
        usual = transformer.no_sync_func, transformer.finalize_model_grads_func
        transformer.no_sync_func = None
        transformer.finalize_model_grads_func = None
        try:
            with ExitStack() as stack:
                for chunk in self.wrapped:
                    stack.enter_context(chunk.no_sync())
                yield
        finally:
            transformer.no_sync_func, transformer.finalize_model_grads_func = usual

    def step(self, lr: float) -> float:
        """Update, and return the gradient's norm before clipping. If that is not finite, nothing is updated."""
        if self.is_accumulating:
            self._add_up_over_ranks()
        self.megatron.prepare_grads()
        norm = self._gradient_norm()
        if math.isfinite(norm):
            grads = list(self._gradients())
            if grads and 0 < self._clip < norm + 1e-6:
                scale_all(grads, self._clip / (norm + 1e-6))
            for group in self.megatron.param_groups:
                group["lr"] = lr
            self.state.finish()
            self.updates += 1  # first, since one that fails midway has touched the weights too
            self.megatron.step_with_ready_grads()
        self.megatron.zero_grad()
        return norm

    def _add_up_over_ranks(self) -> None:
        if self._overlap:  # Megatron then only waits, for what the last backward pass would have begun
            for chunk in self.wrapped:
                chunk.start_grad_sync()
        finalize_model_grads(self.wrapped, None)
        self.is_accumulating = False

    def _gradients(self) -> Iterator[Tensor]:
        for parameter in _parameters_of(self._outer_adams()):
            # A precision-aware optimizer's gradient has another type than its parameter, and so another name.
            gradient = getattr(parameter, "decoupled_grad", parameter.grad)
            if gradient is not None:
                yield gradient

    def _gradient_norm(self) -> float:
        """Return the gradient's norm.

        Without Transformer Engine, Megatron's own norm waits for the device once for each parameter.
        """
        total = torch.zeros((), device=self._device)
        for part in self.megatron.chained_optimizers:
            square = torch.zeros((), device=self._device)
            gradients = part.get_grads_for_grad_norm()
            if gradients:
                square += torch.nn.utils.get_total_norm(gradients).square()
            dist.all_reduce(square, group=part.get_grad_stats_parallel_group())
            total += square
        return math.sqrt(total.item())

    def resume_at(self, updates: int) -> None:
        """Set Adam's count of steps, and make whatever state it has not made yet."""
        self.state.finish()
        self.updates = updates
        for adam in self.adams():
            for group in adam.param_groups:
                for master in group["params"]:
                    state = adam.state[master]
                    if not state and getattr(adam, "master_weights", False):
                        adam.initialize_state(master, False)
                    state.update({name: torch.zeros_like(master) for name in _MOMENTS if name not in state})
                    if isinstance(adam, torch.optim.AdamW):
                        state["step"] = torch.tensor(float(updates), device=master.device)
        for adam in self._outer_adams():
            if not isinstance(adam, torch.optim.AdamW):  # Transformer Engine's and apex's count by group
                for group in adam.param_groups:
                    group["step"] = updates

    def shards(self) -> Iterator[tuple[dist.ProcessGroup, list[Tensor], dict[Tensor, Shard]]]:
        """Yield, for dense parameters and then for experts, the ranks with copies, the parameters, and what is here."""
        self.state.finish()
        if not self.updates:
            self.resume_at(0)
        here = {}
        states = {master: adam.state[master] for adam in self.adams() for master in _parameters_of([adam])}
        for part in (part for part in self.megatron.chained_optimizers if part.optimizer is not None):
            inner_of = getattr(part.optimizer, "param_to_inner_param", {})  # of a hybrid optimizer
            for parameter, run, start in self._runs(part):
                inner = inner_of.get(run, run)
                master = states[inner].get("master_param", inner)
                state = {name: states[inner][name].view(-1) for name in _MOMENTS}
                if parameter.dtype != master.dtype:
                    state["param"] = master.detach().view(-1)
                here[parameter] = Shard(start, master.numel(), state)
        trained = [parameter for chunk in self.wrapped for parameter in chunk.parameters() if parameter.requires_grad]
        groups = {
            True: parallel_state.get_data_parallel_group(),
            False: parallel_state.get_expert_data_parallel_group(),
        }
        for is_dense, group in groups.items():
            parameters = [parameter for parameter in trained if getattr(parameter, "allreduce", True) == is_dense]
            yield group, parameters, {parameter: here[parameter] for parameter in parameters if parameter in here}

    def _runs(self, part: Any) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yield each parameter that `part` updates, the tensor that stands for it, and where in it that starts."""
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
        """Return the master weights and Adam's moments, as far as they are on the device."""
        self.state.finish()
        states = [state for adam in self.adams() for state in adam.state.values()]
        moments = [tensor for state in states for tensor in state.values() if torch.is_tensor(tensor) and tensor.ndim]
        return [tensor for tensor in (*_parameters_of(self.adams()), *moments) if tensor.device == self._device]


def _parameters_of(adams: list[Any]) -> Iterator[Tensor]:
    return (parameter for adam in adams for group in adam.param_groups for parameter in group["params"])


def _state_options(keys: OptimizerOverrides, device: torch.device) -> dict[str, Any]:
    """Return Megatron's options for a state on the host or in fewer bits. On a CPU it is on the host anyway."""
    precision_aware = {"use_precision_aware_optimizer": True, "store_param_remainders": False}  # masters stay whole
    if device.type == "cpu":
        return {}
    if keys.share_on_host:
        return precision_aware | {
            "optimizer_cpu_offload": True,
            "optimizer_offload_fraction": keys.share_on_host,
            "overlap_cpu_optimizer_d2h_h2d": keys.overlap_cpu_optimizer_d2h_h2d,
        }
    first, second = ({"fp32": torch.float32, "bf16": torch.bfloat16}[name] for name in keys.moment_types)
    if first == second == torch.float32:  # the plain optimizer then has the same state and the same results
        return {}
    return precision_aware | {"exp_avg_dtype": first, "exp_avg_sq_dtype": second}


def _finalize_without_dividing(chunks: list[Any], num_tokens: Tensor | None, **kwargs: Any) -> None:
    finalize_model_grads(chunks, None, **kwargs)
