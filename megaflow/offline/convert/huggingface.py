"""A Hugging Face folder's safetensors files."""

import json
from pathlib import Path

from megaflow.errors import UserError
from megaflow.models.hub import open_weights, weight_files
from megaflow.offline.convert.tiles import Tiled
from megaflow.weights.export import SAFETENSORS_DTYPES

_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()}


def read_huggingface(folder: Path) -> dict[str, Tiled]:
    tensors: dict[str, Tiled] = {}
    for path in weight_files(folder):
        # The library checks the file, but would map it, and keep every page that was read.
        with open_weights(path), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise UserError(f"{name} in {path} is not a tensor of 16-, 32- or 64-bit floats")
            position = start + entry["data_offsets"][0]
            tensors[name] = Tiled.at(path, position, tuple(entry["shape"]), _DTYPES[entry["dtype"]])
    return tensors
