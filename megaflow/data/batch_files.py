"""A batch as a Parquet file, with a column for each of its own, so that pandas reads it too.

A ragged column is a column of lists. Text stays text, and other Python values are JSON in a column named `NAME_json`.
"""

import json
import re
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import torch
from torch import Tensor

from megaflow.batch import Batch, Column, Ragged

_JSON = "_json"
_SCALARS = str | int | float | None
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold half an emoji, and Parquet's text cannot


def write_batch(path: Path, batch: Batch) -> None:
    arrays = {}
    for name, column in batch.columns.items():
        if isinstance(column, Ragged):
            offsets = torch.tensor([0, *column.lengths]).cumsum(0).numpy()
            arrays[name] = pyarrow.LargeListArray.from_arrays(offsets, _as_array(column.values))
        elif isinstance(column, Tensor):
            arrays[name] = _as_array(column)
        elif all(isinstance(value, str) and not _SURROGATE.search(value) for value in column):
            arrays[name] = pyarrow.array(column, pyarrow.large_string())
        else:
            texts = [json.dumps(_plain(value)) for value in column]
            arrays[name + _JSON] = pyarrow.array(texts, pyarrow.large_string())
    pyarrow.parquet.write_table(pyarrow.table(arrays), path, compression="zstd")


def read_batch(path: Path) -> Batch:
    table = pyarrow.parquet.read_table(path)
    columns: dict[str, Column] = {}
    for name in table.column_names:
        array = table[name].combine_chunks()
        if array.null_count:
            raise ValueError(f"its column {name} has empty cells")
        if name.endswith(_JSON):
            columns[name.removesuffix(_JSON)] = [json.loads(text) for text in array.to_pylist()]
        elif array.type in (pyarrow.string(), pyarrow.large_string()):
            columns[name] = array.to_pylist()
        elif isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray):
            columns[name] = Ragged(_as_tensor(array.flatten()), array.value_lengths().to_pylist())
        else:
            columns[name] = _as_tensor(array)
    return Batch(**columns)


def _as_array(tensor: Tensor) -> pyarrow.Array:
    """Each dimension after the first becomes a list of fixed size."""
    flat = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    array = pyarrow.array(flat.detach().flatten().numpy())
    for size in reversed(tensor.shape[1:]):
        array = pyarrow.FixedSizeListArray.from_arrays(array, size)
    return array


def _as_tensor(array: pyarrow.Array) -> Tensor:
    if isinstance(array, pyarrow.FixedSizeListArray):
        return _as_tensor(array.flatten()).unflatten(0, (len(array), array.type.list_size))
    return torch.tensor(array.to_numpy(zero_copy_only=False))


def _plain(value: Any) -> Any:
    """Return the value in JSON's own types. What has none becomes text, and so does such a key."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {_key_text(key, value): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, _SCALARS) else str(value)


def _key_text(key: Any, mapping: dict[Any, Any]) -> str:
    """Return a key as JSON has it. Where that text is another key already, the type's name tells the two apart."""
    if isinstance(key, str):
        return key
    text = json.dumps(key) if isinstance(key, _SCALARS) else str(key)
    return f"{text} ({type(key).__name__})" if text in mapping else text
