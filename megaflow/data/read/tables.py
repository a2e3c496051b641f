"""Read the rows of Parquet and Arrow files, as the same rows would come from JSONL."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.ipc
import pyarrow.parquet

from megaflow.data.read.formats import MOST_NESTING, MOST_ROW_BYTES, TOO_DEEP, TOO_LARGE, format_of, is_too_deep
from megaflow.data.read.sparse import SparseDict
from megaflow.errors import UserError

_BATCH_ROWS = 4096
_ARROW_FILE_MARK = b"ARROW1"
LIST_TYPES = (
    pyarrow.ListType,
    pyarrow.LargeListType,
    pyarrow.FixedSizeListType,
    pyarrow.ListViewType,
    pyarrow.LargeListViewType,
)
_REWARD_COLUMNS = ("extra_info", "metadata", "reward_model")
# A struct with one of these is a message or a tool. A template would find a SparseDict's nulls "defined".
_CHAT_FIELDS = frozenset(("role", "from", "function", "parameters"))


def read_tables(key: str, name: str, paths: Sequence[Path]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Read files that together are one table, which error messages call `name`, after the config's `key`."""
    first = 1
    try:
        for batch in itertools.chain.from_iterable(map(_batches, paths)):
            origins = [f"{name}, row {number}" for number in range(first, first + len(batch))]
            yield from zip(origins, _rows(batch, origins), strict=True)
            first += len(batch)
    except pyarrow.ArrowException as error:
        raise UserError(f"{key}: cannot read {name}: {error}") from None


def table_schema(path: Path) -> pyarrow.Schema:
    if format_of(path) == ".parquet":
        with _open_parquet(path) as file:
            return file.schema_arrow
    with pyarrow.OSFile(str(path)) as file:
        return _open_arrow(file).schema


def _open_parquet(path: Path) -> Any:
    # It never holds a whole row group at once.
    return pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True)


def _open_arrow(file: Any) -> Any:
    """Open either of Arrow's layouts: `datasets` writes streams, and pandas and Polars write files."""
    mark = file.read(len(_ARROW_FILE_MARK))
    file.seek(0)
    return pyarrow.ipc.open_file(file) if mark == _ARROW_FILE_MARK else pyarrow.ipc.open_stream(file)


def _batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    for name, count in Counter(table_schema(path).names).items():
        if count > 1:
            raise UserError(f"{path} has {count} columns named {name!r}; rename all but one")
    if format_of(path) == ".parquet":
        with _open_parquet(path) as file:
            yield from file.iter_batches(_BATCH_ROWS, use_threads=False)
        return
    with pyarrow.OSFile(str(path)) as file:
        reader = _open_arrow(file)
        is_stream = isinstance(reader, pyarrow.ipc.RecordBatchStreamReader)
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            batch.validate(full=True)  # Arrow trusts a file's offsets, and damaged ones would crash the process
            for start in range(0, len(batch), _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS)


def _rows(batch: pyarrow.RecordBatch, origins: list[str]) -> list[dict[str, Any]]:
    """Convert a batch. One that is too large or has a fault is halved, until the row to blame stands alone."""
    try:
        if batch.nbytes > MOST_ROW_BYTES:
            raise UserError(TOO_LARGE)
        names = batch.schema.names
        return _dicts(names, [_column(batch.column(name), name) for name in names], len(batch))
    except UserError as error:
        if len(batch) <= 1:
            raise UserError(f"{origins[0]}: {error}") from None
    half = len(batch) // 2
    return _rows(batch.slice(0, half), origins[:half]) + _rows(batch.slice(half), origins[half:])


def _column(array: pyarrow.Array, name: str) -> list[Any]:
    try:
        return _values(array, MOST_NESTING - 1, is_sparse=True if name in _REWARD_COLUMNS else None)
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise UserError(f"column {name!r} has the type JSON, but holds {error.doc!r:.40} ({error.msg})") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"cannot read column {name!r}: {error}") from None


def _values(array: pyarrow.Array, levels: int, is_sparse: bool | None) -> list[Any]:
    """Convert an array whose values may have `levels` of nesting.

    `is_sparse` says whether a struct with nulls becomes a SparseDict. None leaves that to each struct's fields.
    """
    kind = array.type
    values: list[Any]
    if array.null_count == len(array):
        return [None] * len(array)
    if isinstance(kind, pyarrow.JsonType):
        values = [None if text is None else json.loads(text) for text in array.storage.to_pylist()]
        if is_too_deep(values, levels):
            raise UserError(TOO_DEEP)
        return values
    if not isinstance(kind, (pyarrow.StructType, pyarrow.MapType, *LIST_TYPES)):
        return array.to_pylist()
    if not levels:
        raise UserError(TOO_DEEP)
    present = array.drop_null() if array.null_count else array
    if isinstance(kind, pyarrow.StructType):
        values = _structs(present, levels - 1, is_sparse)
    elif isinstance(kind, pyarrow.MapType):
        values = _maps(present, levels - 1, is_sparse)
    else:
        items = _values(present.flatten(), levels - 1, is_sparse)
        values = _divided(items, pyarrow.compute.list_value_length(present).to_pylist())
    if array.null_count:
        remaining = iter(values)
        return [next(remaining) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    return values


def _structs(array: pyarrow.StructArray, levels: int, is_sparse: bool | None) -> list[Any]:
    """Convert structs without their nulls: a column has one type, so each row has the fields of all the others."""
    names = [field.name for field in array.type]
    if is_sparse is None and not _CHAT_FIELDS.isdisjoint(names):
        is_sparse = False
    fields = array.flatten()
    columns = [_values(field, levels, is_sparse) for field in fields]
    if not any(field.null_count for field in fields):
        return _dicts(names, columns, len(array))
    structs: list[Any] = [{} for _ in range(len(array))]
    for name, field, column in zip(names, fields, columns, strict=True):
        for struct, value in itertools.compress(zip(structs, column, strict=True), field.is_valid().to_pylist()):
            struct[name] = value
    if is_sparse is False:
        return structs
    nulls_beside: dict[tuple[str, ...], tuple[str, ...]] = {}
    for index, struct in enumerate(structs):
        if len(struct) < len(names):
            present = tuple(struct)
            if present not in nulls_beside:
                nulls_beside[present] = tuple(name for name in names if name not in struct)
            structs[index] = SparseDict(struct)
            structs[index].nulls = nulls_beside[present]
    return structs


def _maps(array: pyarrow.MapArray, levels: int, is_sparse: bool | None) -> list[Any]:
    offsets = array.offsets.to_pylist()
    start = offsets[0]
    count = offsets[-1] - start
    lengths = [end - begin for begin, end in itertools.pairwise(offsets)]
    keys = _values(array.keys.slice(start, count), levels, is_sparse)
    items = _values(array.items.slice(start, count), levels, is_sparse)
    return [dict(pairs) for pairs in _divided(list(zip(keys, items, strict=True)), lengths)]


def _divided(items: list[Any], lengths: list[int]) -> list[list[Any]]:
    return [items[start:end] for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _dicts(names: list[str], columns: list[list[Any]], count: int) -> list[Any]:
    dicts: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in zip(names, columns, strict=True):
        for fields, value in zip(dicts, column, strict=True):
            fields[name] = value
    return dicts
