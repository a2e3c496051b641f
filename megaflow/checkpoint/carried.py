"""Responses that were sampled ahead of a checkpoint, with weights that it no longer has."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from megaflow.batch import Batch, Ragged

CARRIED = "carried.safetensors"
_LENGTHS = ".lengths"
_RECORDS = "episode_record"  # agents' records, which are kept as the bytes of their JSON


def save_carried(folder: Path, batch: Batch) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for name, column in batch.tensors().columns.items():
        if isinstance(column, Ragged):
            tensors |= {name: column.values, name + _LENGTHS: torch.tensor(column.lengths)}
        else:
            tensors[name] = torch.as_tensor(column)
    if batch.has_agents:
        tensors[_RECORDS] = torch.frombuffer(bytearray(json.dumps(batch[_RECORDS]).encode()), dtype=torch.uint8)
    # safetensors' own writer would report a full disk with an error that is not an OSError.
    (folder / CARRIED).write_bytes(save({name: tensor.clone() for name, tensor in tensors.items()}))


def is_of_stream(carried: Batch) -> bool:
    """Say whether these are the groups of an asynchronous run. If not, they are the next step's whole batch."""
    return "token_versions" in carried


def load_carried(folder: Path) -> Batch | None:
    if not (folder / CARRIED).exists():
        return None
    tensors = load_file(folder / CARRIED)
    records = Batch(**{_RECORDS: json.loads(tensors.pop(_RECORDS).numpy().tobytes())} if _RECORDS in tensors else {})
    return records.join(
        **{
            name: Ragged(tensor, tensors[name + _LENGTHS].tolist()) if name + _LENGTHS in tensors else tensor
            for name, tensor in tensors.items()
            if not name.endswith(_LENGTHS)
        }
    )
