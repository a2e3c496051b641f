"""Write safetensors files a tensor at a time and in any order, where the library needs a whole shard in memory."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from megaflow.models.files.reading import DTYPES, INDEX_FILE, SINGLE_FILE

SHARD_BYTES = 5 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

type Outline = dict[str, Tensor]  # each tensor as a meta tensor
type Part = tuple[str, int | None, Tensor]  # a tensor by its name, or that index of it along its first axis


def write_shards(folder: Path, outline: Outline, parts: Iterable[Part]) -> None:
    """Write a model's weights, in one file or in shards with an index."""
    shards: list[Outline] = []
    room = 0
    for name, tensor in outline.items():
        if tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    files = {folder / _shard_name(number, len(shards)): shard for number, shard in enumerate(shards, 1)}
    write_files(files, parts)
    if len(files) > 1:
        file_of_tensor = {name: path.name for path, shard in files.items() for name in shard}
        size = sum(tensor.nbytes for tensor in outline.values())
        index = {"metadata": {"total_size": size}, "weight_map": file_of_tensor}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def write_files(files: dict[Path, Outline], parts: Iterable[Part]) -> None:
    places = {name: (path, at) for path, outline in files.items() for name, at in _write_header(path, outline).items()}
    unwritten = {name: tensor.nbytes for outline in files.values() for name, tensor in outline.items()}
    for name, index, tensor in parts:
        path, position = places[name]
        with path.open("r+b") as file:
            file.seek(position + (index or 0) * tensor.nbytes)
            file.write(tensor.cpu().flatten().view(DTYPES["U8"]).numpy().data)
        unwritten[name] -= tensor.nbytes
        del tensor  # before the next is read
    if odd := [name for name, left in unwritten.items() if left]:
        raise LookupError(f"{odd[0]} was not written exactly once")
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _write_header(path: Path, outline: Outline) -> dict[str, int]:
    """Start a file, and return the position of each of its tensors."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    for name in sorted(outline, key=lambda name: -outline[name].itemsize):  # widest first keeps every tensor aligned
        tensor = outline[name]
        starts[name] = end
        end += tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": (starts[name], end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    size = path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: size + start for name, start in starts.items()}


def _shard_name(number: int, count: int) -> str:
    return SINGLE_FILE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
