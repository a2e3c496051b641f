"""Add adapters' outputs to those of Megatron's layers. They are never merged here, where bf16 would round them."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import linear, pad

from megaflow.engines.megatron.experts import GroupedExperts
from megaflow.engines.megatron.kernels.products import grouped_linear
from megaflow.engines.megatron.kernels.updates import add_low_rank, add_update
from megaflow.models.architecture import Target
from megaflow.models.lora import rows_of_sections
from megaflow.models.spec import ModelSpec
from megaflow.weights.shards import megatron_pieces

_RANK_MULTIPLE = 8  # the grouped product needs rows of a multiple of 16 bytes


class Adapter(torch.nn.Module):
    """One module's A, which leads `down` to the rank, and its B, which leads `up` again."""

    def __init__(self, target: Target, down: Tensor, up: Tensor, scale: float) -> None:
        super().__init__()
        self.target = target
        self.down: Any = torch.nn.Parameter(down)
        self.up: Any = torch.nn.Parameter(up)
        self.scale = scale


class LinearUpdate:
    """The adapters of the modules that one linear layer fuses. Only values of the rank's size cross TP ranks."""

    is_on = True

    def __init__(self, layer: Any, adapters: list[Adapter], spec: ModelSpec, config: TransformerConfig) -> None:
        self._adapters = adapters
        self._is_scattered = config.sequence_parallel
        self._divides_outputs = isinstance(layer, tensor_parallel.ColumnParallelLinear)
        self._divides_inputs = isinstance(layer, tensor_parallel.RowParallelLinear)
        group = parallel_state.get_tensor_model_parallel_group()
        inputs = layer.weight.shape[1]
        first_input = group.rank() * inputs if self._divides_inputs else 0
        self._own_inputs = slice(first_input, first_input + inputs)
        self._own_rows = self._rows_here(len(layer.weight), spec).to(layer.weight.device)
        for adapter in adapters:  # a rank that sees only some tokens or channels has only a part of the gradient
            adapter.down.sum_gradients_across_tp_domain = self._is_scattered or self._divides_inputs
            adapter.up.sum_gradients_across_tp_domain = self._is_scattered or self._divides_outputs
        self._narrow: Tensor | None = None  # from before the layer until after it
        layer.register_forward_pre_hook(self._lead_down)
        layer.register_forward_hook(self._add)

    def _rows_here(self, count: int, spec: ModelSpec) -> Tensor:
        """Return each output's row among all Bs end to end. An output with no adapter gets the row after those."""
        if self._divides_inputs:
            return torch.arange(count)
        group = parallel_state.get_tensor_model_parallel_group()
        rows = torch.full((count,), sum(len(adapter.up) for adapter in self._adapters))
        first = 0
        for adapter in self._adapters:
            for kind, section in rows_of_sections(spec, adapter.target).items():
                for start, stop, offset in megatron_pieces(spec, kind, group.size(), group.rank()):
                    rows[offset : offset + stop - start] = first + section[start:stop]
            first += len(adapter.up)
        return rows

    def _lead_down(self, layer: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if not self.is_on:
            return arguments
        down = torch.cat([adapter.down[:, self._own_inputs] for adapter in self._adapters])
        inputs, self._narrow = _Down.apply(arguments[0], down)
        return inputs, *arguments[1:]

    def _add(self, layer: Any, arguments: tuple[Tensor, ...], result: Any) -> Any:
        if self._narrow is None:
            return result
        all_rows = torch.block_diag(*(adapter.up * adapter.scale for adapter in self._adapters))
        up = pad(all_rows, (0, 0, 0, 1)).index_select(0, self._own_rows)
        narrow = self._exchanged(self._narrow)
        self._narrow = None
        output, *bias = result if isinstance(result, tuple) else [result]
        output = add_low_rank(output, narrow, up)
        return (output, *bias) if bias else output

    def _exchanged(self, narrow: Tensor) -> Tensor:
        """Do to the values between A and B what the layer does to its inputs or to its outputs."""
        if self._divides_outputs and self._is_scattered:
            return tensor_parallel.gather_from_sequence_parallel_region(narrow)
        if self._divides_outputs:
            return tensor_parallel.copy_to_tensor_model_parallel_region(narrow)
        if self._divides_inputs and self._is_scattered:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow)
        if self._divides_inputs:
            return tensor_parallel.reduce_from_tensor_model_parallel_region(narrow)
        return narrow


class _Down(torch.autograd.Function):
    """Multiplies by A, and hands the inputs on to the layer. A product then adds A's share to the layer's gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(inputs, down)
        return inputs, linear(inputs, down)

    @staticmethod
    def backward(ctx: Any, grad_inputs: Tensor, grad_narrow: Tensor) -> tuple[Tensor, Tensor]:
        inputs, down = ctx.saved_tensors
        grad_narrow = grad_narrow.flatten(0, -2)
        total = grad_inputs.flatten(0, -2).addmm_(grad_narrow, down)  # the layer has made it, and nothing else has it
        return total.view(inputs.shape), grad_narrow.T @ inputs.flatten(0, -2)


class ExpertsUpdate:
    """The adapters of one matrix of every expert on this rank."""

    is_on = True

    def __init__(self, experts: GroupedExperts, matrix: str, adapter: Adapter) -> None:
        self._adapter = adapter
        adapter.down.allreduce = adapter.up.allreduce = getattr(experts, matrix).allreduce
        experts.updates[matrix] = self._add

    def _add(self, rows: Tensor, counts: Tensor, output: Tensor) -> Tensor:
        if not self.is_on:
            return output
        adapter = self._adapter
        down = adapter.down
        up = adapter.up
        if lacking := -adapter.target.rank % _RANK_MULTIPLE:
            down = pad(down, (0, 0, 0, lacking))
            up = pad(up, (0, lacking))
        narrow = grouped_linear(rows, down, counts) * adapter.scale
        return add_update(output, grouped_linear(narrow, up, counts))
