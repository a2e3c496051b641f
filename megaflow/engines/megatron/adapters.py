"""LoRA's adapters on one rank: their parameters, how they start, and the updates that they stand for.

Each Hugging Face module has its own A and B, even where Megatron fuses several. Every TP rank holds them whole and
uses its part, so a checkpoint is the same at any layout. Those of experts are divided by EP, as the experts are.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from torch import Tensor

from megaflow.engines.megatron.low_rank import Adapter, ExpertsUpdate, LinearUpdate
from megaflow.models.architecture import Target
from megaflow.models.blocks import VALUE_HEAD
from megaflow.models.lora import factor_shapes, read_factors, rows_of_sections
from megaflow.models.spec import ModelSpec, Weight
from megaflow.weights.merging import LowRank


class Adapters:
    """It freezes the chunks' loaded weights, and adds adapters to them. A value head is still trained whole."""

    def __init__(self, chunks: list[Any], spec: ModelSpec) -> None:
        assert spec.lora is not None
        self._spec = spec
        self._lora = spec.lora
        group = parallel_state.get_expert_model_parallel_group()
        count = spec.experts // group.size()
        self._own_experts = range(group.rank() * count, (group.rank() + 1) * count)
        self._updates: list[LinearUpdate | ExpertsUpdate] = []
        self._sections: dict[Weight, tuple[Adapter, Tensor]] = {}  # each weight's adapter, and its rows of B
        self.tensors: dict[str, Tensor] = {}  # all that is trained here
        for chunk in chunks:
            self._add_to(chunk)
        self._read_starting_adapter()

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        for update in self._updates:
            update.is_on = False
        try:
            yield
        finally:
            for update in self._updates:
                update.is_on = True

    def update_of(self, weight: Weight) -> LowRank | None:
        section = self._sections.get(weight._replace(expert=None))
        if section is None:
            return None
        adapter, rows = section
        index = ... if weight.expert is None else weight.expert - self._own_experts.start
        return LowRank(adapter.down.detach()[index], adapter.up.detach()[index], rows, adapter.scale)

    def checkpoint_entries(self) -> dict[Tensor, ShardedTensor]:
        experts = parallel_state.get_expert_model_parallel_group()
        entries = {}
        for name, tensor in self.tensors.items():
            offsets = []
            replica = 0, parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_data_parallel_rank()
            if tensor.ndim == 3:
                offsets = [(0, experts.rank(), experts.size())]
                replica = 0, 0, parallel_state.get_expert_data_parallel_rank()
            entries[tensor] = ShardedTensor.from_rank_offsets(name, tensor, *offsets, replica_id=replica)
        return entries

    def _add_to(self, chunk: Any) -> None:
        chunk.requires_grad_(False)
        if hasattr(chunk, "value_head"):
            self.tensors[VALUE_HEAD.name] = chunk.value_head.weight.requires_grad_()
        if chunk.pre_process:  # recomputed layers and the pipeline's backward pass reach only inputs with a gradient
            chunk.embedding.register_forward_hook(lambda module, inputs, embedded: embedded.requires_grad_())
        chunk.adapters = torch.nn.ModuleList()
        for layer in chunk.decoder.layers:
            by_parameter = defaultdict(list)
            for target in (target for target in self._lora.targets if target.layer == layer.layer_number - 1):
                adapter = self._new_adapter(target, next(layer.parameters()))
                chunk.adapters.append(adapter)
                by_parameter[target.kinds[0].megatron.partition("{layer}.")[2]].append(adapter)
            for parameter, adapters in by_parameter.items():
                module, _, name = parameter.removesuffix(".weight").partition(".local_experts.{expert}.")
                if name:
                    self._updates.append(ExpertsUpdate(layer.get_submodule(module), name, *adapters))
                else:
                    self._updates.append(LinearUpdate(layer.get_submodule(module), adapters, self._spec, chunk.config))

    def _new_adapter(self, target: Target, like: Tensor) -> Adapter:
        down_shape, up_shape = (shape[-2:] for shape in factor_shapes(self._spec, target))
        if target.is_of_experts:
            down = torch.stack([self._random(f"{target.name}.{expert}", down_shape) for expert in self._own_experts])
        else:
            down = self._random(target.name, down_shape)
        adapter = Adapter(target, down.to(like), like.new_zeros(*down.shape[:-2], *up_shape), self._lora.scale(target))
        for parameter in adapter.parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        self.tensors |= {f"{target.name}.lora_A": adapter.down, f"{target.name}.lora_B": adapter.up}
        for kind, rows in rows_of_sections(self._spec, target).items():
            self._sections[Weight(kind, target.layer)] = adapter, rows.to(like.device)
        return adapter

    def _random(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Draw an A from the seed and its name alone, so that every layout starts from the same adapters."""
        digest = hashlib.blake2b(f"{self._lora.seed} {name}".encode(), digest_size=8).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest))
        rank, inputs = shape
        if self._lora.start == "xavier":
            return torch.empty(shape).normal_(0, (2 / (rank + inputs)) ** 0.5, generator=generator)
        return torch.empty(shape).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)

    def _read_starting_adapter(self) -> None:
        if self._lora.folder is None:
            return
        for name, whole in read_factors(self._lora, self._spec, set(self.tensors)):
            own = whole[self._own_experts.start : self._own_experts.stop] if whole.ndim == 3 else whole
            self.tensors[name].detach().copy_(own)
