"""Responses that were sampled ahead of a checkpoint, with weights that it no longer has."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save

from megaflow.batch import Batch, Ragged

CARRIED = "carried.safetensors"
_LENGTHS = ".lengths"


def save_carried(folder: Path, batch: Batch) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for name, column in batch.tensors().columns.items():
        if isinstance(column, Ragged):
            tensors |= {name: column.values, name + _LENGTHS: torch.tensor(column.lengths)}
        else:
            tensors[name] = torch.as_tensor(column)
    # safetensors' own writer would report a full disk with an error that is not an OSError.
    (folder / CARRIED).write_bytes(save({name: tensor.clone() for name, tensor in tensors.items()}))


def load_carried(folder: Path) -> Batch | None:
    if not (folder / CARRIED).exists():
        return None
    tensors = load_file(folder / CARRIED)
    return Batch(
        **{
            name: Ragged(tensor, tensors[name + _LENGTHS].tolist()) if name + _LENGTHS in tensors else tensor
            for name, tensor in tensors.items()
            if not name.endswith(_LENGTHS)
        }
    )
