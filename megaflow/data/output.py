"""Write the rows of input files again with more columns, as Parquet, JSONL or JSON."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from megaflow.config.schema.data import DataConfig
from megaflow.data.files import find_files, read_rows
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
        inputs = list(find_files("data.path", config.path))
        try:
            if path.exists() and any(map(path.samefile, inputs)):
                raise UserError(f"data.output_path={path} is also an input; choose another")
            if path.is_dir() or (path.exists() and not overwrite):
                raise UserError(f"data.output_path={path} exists; choose another, or replace a file with --overwrite")
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise UserError(f"cannot write to data.output_path={path}: {error.strerror}") from None
        self._schema = _parquet_schema(inputs, added) if self.is_parquet else None

    def write(self, rows: Iterable[dict[str, Any]]) -> None:
        """Row by row. The file appears only when it is whole."""
        unfinished = self.path.with_name(f".{self.path.name}.writing")
        try:
            (self._write_parquet if self.is_parquet else self._write_json)(unfinished, rows)
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())
            unfinished.replace(self.path)
        except (OSError, pyarrow.ArrowException) as error:
            raise RunError(f"cannot write {self.path}: {error}") from None
        finally:
            unfinished.unlink(missing_ok=True)

    def _write_parquet(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        assert self._schema is not None
        nulls = {field.name: None for field in self._schema if field.type == pyarrow.null()}
        with pyarrow.parquet.ParquetWriter(path, self._schema) as writer:
            for group in itertools.batched(rows, _ROWS_A_GROUP):
                writer.write_table(pyarrow.Table.from_pylist([row | nulls for row in group], self._schema))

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


def _parquet_schema(inputs: list[Path], added: dict[str, pyarrow.DataType]) -> pyarrow.Schema:
    types: dict[str, pyarrow.DataType] = {}
    name = ""
    try:
        for path in inputs:
            for name, column in _columns(path):
                if name not in added:
                    found = column if isinstance(column, pyarrow.DataType) else pyarrow.array(column).type
                    both = [pyarrow.schema({name: known}) for known in (types.get(name, found), found)]
                    types[name] = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
        for name, found in types.items():
            types[name] = pyarrow.null() if found == _NO_FIELDS else found  # Parquet has no empty structs
            pyarrow.parquet.write_table(pyarrow.schema({name: types[name]}).empty_table(), pyarrow.MockOutputStream())
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise UserError(
            f"Parquet cannot hold the input's column {name!r} in one type ({error}); "
            "give a data.output_path that ends in .jsonl"
        ) from None
    return pyarrow.schema(types | added)


def _columns(path: Path) -> Iterator[tuple[str, pyarrow.DataType | list[Any]]]:
    """Yield each column's type, or in a JSON file its values, a group of rows at a time."""
    if path.suffix.lower() == ".parquet":
        yield from ((field.name, field.type) for field in pyarrow.parquet.read_schema(path))
        return
    for group in itertools.batched(read_rows("data.path", path), _ROWS_A_GROUP):
        for name in dict.fromkeys(name for row in group for name in row.columns):
            yield name, [row.columns.get(name) for row in group]
