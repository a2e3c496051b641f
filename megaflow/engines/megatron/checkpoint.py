"""Describe and load a rank's part of a Megatron distributed checkpoint.

Adam's state is stored in the shape of its parameter, beside it, so it loads at any layout and in either optimizer.
Megatron's own optimizer formats load neither across the plain and the distributed optimizer, nor across EP sizes.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megaflow.engines.megatron.optimizer import Optimizer, Shard
from megaflow.engines.megatron.parameters import mapped_buffers
from megaflow.models.spec import ModelSpec
from megaflow.weights.transformer_engine_names import with_fused_norms

type Description = dict[Tensor, Any]  # each saved tensor's place in the checkpoint


def entries_to_save(described: Description, optimizer: Optimizer) -> dict[str, Any]:
    """Describe what this rank saves.

    Each parameter's state is written by the DP rank that holds its first element, so all ranks share the work.
    """
    entries = list(described.values())
    for group, parameters, shards in optimizer.shards():
        for parameter, state in _gathered(group, parameters, shards):
            model = described[parameter]
            as_first_replica = replace(model, replica_id=(*model.replica_id[:-1], 0))
            entries += [_state_entry(as_first_replica, name, tensor) for name, tensor in state.items()]
    return {f"entry{index}": entry for index, entry in enumerate(entries)}


def load_weights(folder: Path, described: Description) -> None:
    """Load this rank's weights. A value head that the checkpoint lacks is left as it is."""
    stored = dist_checkpointing.load_tensors_metadata(str(folder))
    wanted = {p: entry for p, entry in described.items() if entry.key in stored or "value_head" not in entry.key}
    for parameter, tensor in zip(wanted, _load(folder, list(wanted.values())), strict=True):
        parameter.data.copy_(tensor)


def load_optimizer(folder: Path, described: Description, optimizer: Optimizer, updates: int) -> None:
    optimizer.resume_at(updates)
    wanted = [
        (_state_entry(described[parameter], name, torch.zeros(parameter.shape)), shard.start, own)
        for _, _, shards in optimizer.shards()
        for parameter, shard in shards.items()
        for name, own in shard.state.items()
    ]
    for (_, start, own), whole in zip(wanted, _load(folder, [entry for entry, _, _ in wanted]), strict=True):
        own.copy_(whole.flatten()[start : start + len(own)])


def _load(folder: Path, entries: list[Any]) -> list[Tensor]:
    keyed = {f"entry{index}": entry for index, entry in enumerate(entries)}
    loaded = dist_checkpointing.load(dict(keyed), str(folder), validate_access_integrity=False)
    return [loaded[key] for key in keyed]


def describe(chunks: list[Any], spec: ModelSpec) -> Description:
    """Megatron's description of each parameter's place in the whole model, which is the same with and without TE."""
    metadata = {
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "non_homogeneous_layers": not spec.has_like_layers,
    }
    # GPTModel's own method insists on an output layer, which a critic lacks.
    owners = [MegatronModule if hasattr(chunk, "value_head") else type(chunk) for chunk in chunks]
    entries = nested_values([o.sharded_state_dict(c, metadata=metadata) for o, c in zip(owners, chunks, strict=True)])
    by_id = {id(entry.data): entry for entry in entries if isinstance(entry, ShardedTensor | ShardedTensorFactory)}
    for entry in by_id.values():  # before experts, only the layers without TE give the norm its fused name
        entry.key = with_fused_norms(entry.key)
    tensors = [tensor for chunk in chunks for tensor in (*chunk.parameters(), *mapped_buffers(chunk).values())]
    return {tensor: by_id[id(tensor)] for tensor in tensors}


def _state_entry(model: Any, name: str, tensor: Tensor) -> Any:
    dtype = {"dtype": tensor.dtype} if isinstance(model, ShardedTensor) else {}
    return replace(model, key=f"optimizer.state.{name}.{model.key}", data=tensor, **dtype)


def _gathered(
    group: dist.ProcessGroup, parameters: list[Tensor], shards: dict[Tensor, Shard]
) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yield the whole state of the parameters that this rank writes.

    Only those that straddle ranks are sent anywhere.
    """
    own = {i: (shards[p].start, shards[p].length) for i, p in enumerate(parameters) if p in shards}
    held: list[Any] = [None] * group.size()
    dist.all_gather_object(held, own, group)
    for index, parameter in enumerate(parameters):
        pieces = [(rank, *ranges[index]) for rank, ranges in enumerate(held) if index in ranges]
        if pieces[0][2] == parameter.numel():  # if every rank has all of it, they take turns
            pieces = [pieces[index % len(pieces)]]
        (writer, _, _), *others = pieces
        if group.rank() == writer:
            state = {}
            for name, first in shards[parameter].state.items():
                parts = [first if first.dtype == torch.float32 else first.cpu().float()]  # a checkpoint has fp32
                for rank, _, length in others:  # through the device, since NCCL cannot reach a state on the host
                    part = torch.empty(length, device=parameter.device)
                    dist.recv(part, group=group, group_src=rank)
                    parts.append(part.to(parts[0].device))
                state[name] = (torch.cat(parts) if others else parts[0]).view(parameter.shape)
            yield parameter, state
        elif any(rank == group.rank() for rank, _, _ in others):
            for tensor in shards[parameter].state.values():
                dist.send(tensor.to(parameter.device, torch.float32), group=group, group_dst=writer)
