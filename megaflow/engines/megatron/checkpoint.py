"""A rank's part of a Megatron distributed checkpoint: describe it, load it, and write it in the background.

Adam's state is stored in the shape of its parameter, beside it, so it loads at any layout and in either optimizer.
Megatron's own optimizer formats load neither across the plain and the distributed optimizer, nor across EP sizes.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.strategies import torch as strategies
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.distributed import checkpoint

from megaflow.checkpoint.manifest import checksum
from megaflow.engines.megatron.optimizer import Optimizer, Shard
from megaflow.engines.megatron.parameters import mapped_buffers
from megaflow.internals.megatron import entries_to_write
from megaflow.models.spec import ModelSpec
from megaflow.weights.link import peer_timeout
from megaflow.weights.transformer_engine_names import with_fused_norms

type Description = dict[Tensor, Any]  # each saved tensor's place in the checkpoint
type WhenWritten = Callable[[dict[Path, str]], None]  # it gets the checksums of the ranks' files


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


class BackgroundWriter:
    """All ranks make the same calls. At most one checkpoint is being written at a time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._group: Any = None
        self._writing: Future[None] | None = None

    def begin(self, entries: dict[str, Any], folder: Path, when_written: WhenWritten) -> None:
        """Return once the entries' tensors may change. The first rank calls `when_written` when all have written."""
        self.finish()
        if self._group is None:  # the thread's collectives must not mix with those of the training
            self._group = dist.new_group(backend="gloo", timeout=peer_timeout())
        folder.mkdir(parents=True, exist_ok=True)
        copier = _HostCopier()
        dist_checkpointing.save(entries, str(folder), copier)
        self._writing = self._thread.submit(self._write, copier.copies, folder, when_written)

    def check(self) -> None:
        """Raise the failure of the write, if it has failed by now."""
        if self._writing is not None and self._writing.done():
            self.finish()

    def finish(self) -> None:
        """Wait for the write. One that has failed raises at every call, so that it never passes for whole."""
        if self._writing is not None:
            self._writing.result()

    def _write(self, copies: dict[str, Any], folder: Path, when_written: WhenWritten) -> None:
        # Copying ahead would open a CUDA context from this thread, on the node's first GPU.
        writer = checkpoint.FileSystemWriter(folder, per_thread_copy_ahead=0)
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            checkpoint.save(copies, storage_writer=writer, planner=planner, process_group=self._group)
        except checkpoint.CheckpointException as failure:  # it is no Exception, so nothing above would report it
            rank, (cause, _) = min(failure.failures.items())
            raise OSError(f"rank {rank} could not write to {folder}: {cause}") from cause
        finally:
            copies.clear()
        # Each rank reads back its own files, which are still in its node's cache.
        own = {path: checksum(path) for path in folder.glob(f"__{self._group.rank()}_*.distcp")}
        by_rank: list[Any] = [None] * self._group.size()
        dist.all_gather_object(by_rank, own, self._group)
        if self._group.rank() == 0:
            when_written({path: digest for files in by_rank for path, digest in files.items()})


class _HostCopier(strategies.TorchDistSaveShardedStrategy):
    """Where Megatron's strategy writes what this rank is to write, this one copies it.

    Megatron's own way to save in the background needs a further package and a process for each rank.
    """

    def save(self, entries: dict[str, Any], checkpoint_dir: Path) -> None:
        own = entries_to_write(entries)
        for pieces in own.values():
            for piece in pieces:
                if isinstance(piece, ShardedTensor):
                    piece.data = _copy_to_host(piece.data.detach())
        self.copies = strategies.mcore_to_pyt_state_dict(own)


def _copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy asks for huge pages, which PyTorch does not. Faults on small pages would lengthen the stall."""
    memory = torch.from_numpy(np.empty(tensor.numel(), f"i{tensor.element_size()}"))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
