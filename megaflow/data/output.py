"""Write the output of `generate` and `eval`: the input's rows with more columns, as Parquet, JSONL or JSON.

Until `generate` has finished, a `Journal` keeps its responses on disk, so that a kill loses none of them.
"""

import fcntl
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from megaflow.atomic import flush
from megaflow.config.schema.data import DataConfig
from megaflow.data.files import read_rows
from megaflow.data.read.formats import TABLE_FORMATS, format_of
from megaflow.data.read.reasoning_gym import tasks_among
from megaflow.data.read.sources import find_sources
from megaflow.data.read.tables import LIST_TYPES, table_schema
from megaflow.errors import RunError, UserError

_ROWS_A_GROUP = 4096
_NO_FIELDS = pyarrow.struct([])


class Output:
    """`data.output_path`, checked before the work that fills it. `added` has the types of the new columns."""

    def __init__(self, config: DataConfig, added: dict[str, pyarrow.DataType], overwrite: bool) -> None:
        assert config.output_path
        self.path = path = Path(config.output_path).expanduser()
        self.is_parquet = path.suffix.lower() == ".parquet"
        if not self.is_parquet and path.suffix.lower() not in (".jsonl", ".json"):
            raise UserError(f"data.output_path={path} should end in one of .parquet, .jsonl, .json")
        sources = list(find_sources("data.path", config.path))
        inputs = [file for source in sources for file in source.files]
        try:
            if path.exists() and any(map(path.samefile, inputs)):
                raise UserError(f"data.output_path={path} is also an input; choose another")
            for folder in {source.folder for source in sources if source.folder}:
                if path.resolve().is_relative_to(folder.resolve()):
                    raise UserError(f"data.output_path={path} would become a shard of {folder}; choose another folder")
            if path.is_dir() or (path.exists() and not overwrite):
                raise UserError(f"data.output_path={path} exists; choose another, or replace a file with --overwrite")
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise UserError(f"cannot write to data.output_path={path}: {error.strerror}") from None
        self._schema = _parquet_schema([*inputs, *tasks_among(config.path)], added, config) if self.is_parquet else None

    def write(self, rows: Iterable[dict[str, Any]]) -> None:
        """Write the rows as they come. The file gets its name only when it is complete."""
        unfinished = self.path.with_name(f".{self.path.name}.writing")
        try:
            (self._write_parquet if self.is_parquet else self._write_json)(unfinished, rows)
            flush(unfinished)
            unfinished.replace(self.path)
        except (OSError, pyarrow.ArrowException) as error:
            raise RunError(f"cannot write {self.path}: {error}") from None
        finally:
            unfinished.unlink(missing_ok=True)

    def _write_parquet(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        assert self._schema is not None
        nulls = {field.name: None for field in self._schema if field.type == pyarrow.null()}
        # Arrow builds no nested JSON from Python's values, so it is built as text and then cast.
        stored = pyarrow.schema([field.with_type(_with_json_as_text(field.type)) for field in self._schema])
        with_json = [field for field in self._schema if field.type != stored.field(field.name).type]
        with pyarrow.parquet.ParquetWriter(path, self._schema) as writer:
            for group in itertools.batched(rows, _ROWS_A_GROUP):
                filled = [row | nulls for row in group]
                for row, field in itertools.product(filled, with_json):
                    row[field.name] = _with_json_encoded(row.get(field.name), field.type)
                table = pyarrow.Table.from_pylist(filled, stored)
                writer.write_table(table.cast(self._schema) if with_json else table)

    def _write_json(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
        # Half of a Unicode character is written as the escape that it was read from.
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            if self.path.suffix.lower() == ".jsonl":
                file.writelines(encode(row) + "\n" for row in rows)
            else:
                file.write("[")
                file.writelines((",\n" if index else "\n") + encode(row) for index, row in enumerate(rows))
                file.write("\n]\n")


def _parquet_schema(inputs: list[Path | str], added: dict[str, pyarrow.DataType], config: DataConfig) -> pyarrow.Schema:
    types: dict[str, pyarrow.DataType] = {}
    name = ""
    try:
        for path in inputs:
            for name, column in _columns(path, config):
                if name not in added:
                    found = column if isinstance(column, pyarrow.DataType) else pyarrow.array(column).type
                    both = [pyarrow.schema({name: known}) for known in (types.get(name, found), found)]
                    types[name] = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
        for name, found in types.items():
            types[name] = pyarrow.null() if found == _NO_FIELDS else found  # Parquet has no empty structs
            pyarrow.parquet.ParquetWriter(pyarrow.MockOutputStream(), pyarrow.schema({name: types[name]})).close()
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise UserError(
            f"Parquet cannot hold the input's column {name!r} in one type ({error}); "
            "give a data.output_path that ends in .jsonl"
        ) from None
    return pyarrow.schema(types | added)


def _columns(path: Path | str, config: DataConfig) -> Iterator[tuple[str, pyarrow.DataType | list[Any]]]:
    """Yield each column's type, or of a text file or a generated task its values, a group of rows at a time."""
    if isinstance(path, Path) and format_of(path) in TABLE_FORMATS:
        try:
            schema = table_schema(path)
        except (OSError, pyarrow.ArrowException) as error:
            raise UserError(f"data.path: cannot read {path}: {error}") from None
        yield from ((field.name, field.type) for field in schema)
        return
    for group in itertools.batched(read_rows("data.path", path, config, has_truths=True), _ROWS_A_GROUP):
        for name in dict.fromkeys(name for row in group for name in row.columns):
            yield name, [row.columns.get(name) for row in group]


def _with_json_as_text(kind: pyarrow.DataType) -> pyarrow.DataType:
    """Return a type with text wherever this one has JSON."""
    if isinstance(kind, pyarrow.JsonType):
        return kind.storage_type
    if isinstance(kind, pyarrow.StructType):
        return pyarrow.struct([field.with_type(_with_json_as_text(field.type)) for field in kind])
    if isinstance(kind, pyarrow.MapType):
        items = _with_json_as_text(kind.item_type)
        return kind if items == kind.item_type else pyarrow.map_(kind.key_type, items)
    if isinstance(kind, LIST_TYPES):
        items = _with_json_as_text(kind.value_type)
        return kind if items == kind.value_type else pyarrow.list_(items)
    return kind


def _with_json_encoded(value: Any, kind: pyarrow.DataType) -> Any:
    """Encode again the parts of a value that were decoded because their type is JSON."""
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.dumps(value)
    if isinstance(kind, pyarrow.StructType):
        return {field.name: _with_json_encoded(value.get(field.name), field.type) for field in kind}
    if isinstance(kind, pyarrow.MapType):
        return {name: _with_json_encoded(item, kind.item_type) for name, item in value.items()}
    if isinstance(kind, LIST_TYPES):
        return [_with_json_encoded(item, kind.value_type) for item in value]
    return value


def journal_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


class Journal:
    """A file with a line of settings, then a line for each row that has been sampled. It is locked until `close`."""

    def __init__(self, output: Path, rows: int, settings: dict[str, Any]) -> None:
        self.folder = journal_folder(output)
        self._starts = np.zeros(rows, np.int64)  # of each row's line, or 0
        try:
            self.folder.mkdir(exist_ok=True)
            self._file = (self.folder / "responses.jsonl").open("a+b")
        except OSError as error:
            raise UserError(f"cannot write to {self.folder}: {error.strerror}") from None
        try:
            self._lock()
            self._read(json.loads(json.dumps(settings)))
        except BaseException:
            self.close()
            raise

    def missing(self) -> np.ndarray:
        return np.flatnonzero(self._starts == 0)

    def add(self, rows: dict[int, list[str]]) -> None:
        try:
            self._file.seek(0, os.SEEK_END)
            for row, responses in rows.items():
                self._starts[row] = self._file.tell()
                self._file.write(json.dumps([row, responses]).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise RunError(f"cannot write to {self.folder}: {error.strerror}") from None

    def responses(self, row: int) -> list[str]:
        self._file.seek(self._starts[row])
        return list(json.loads(self._file.readline())[1])

    def remove(self) -> None:
        self.close()  # first, because NFS keeps an open file's folder
        shutil.rmtree(self.folder, ignore_errors=True)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another megaflow generate is writing to {self.folder}") from None
        except OSError:  # a file system without locks
            pass

    def _read(self, settings: dict[str, Any]) -> None:
        self._file.seek(0)
        header = self._file.readline()
        first = self._file.readline()
        if not first.endswith(b"\n"):  # nothing was sampled, so any settings will do
            self._file.truncate(0)
            self._file.write(json.dumps(settings).encode() + b"\n")
            return
        try:
            earlier = json.loads(header)
            if changed := [name for name in settings if earlier.get(name) != settings[name]]:
                raise UserError(
                    f"{self.folder} holds responses that were sampled with another {' and '.join(changed)}; "
                    "go back to that, or remove the folder to start afresh"
                )
            end = self._file.seek(len(header))
            for line in self._file:
                if line.endswith(b"\n"):  # a kill may have cut the last one short
                    self._starts[json.loads(line)[0]] = end
                    end += len(line)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(f"{self.folder} is damaged; remove it to start afresh") from None
        self._file.truncate(end)
