"""Read the rows of Parquet, JSONL and JSON files."""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from megaflow.errors import UserError


class Row(NamedTuple):
    origin: str  # where a person would look for it: "train.jsonl, line 3"
    columns: dict[str, Any]


def read_rows(key: str, patterns: Any) -> Iterator[Row]:
    """`patterns` is the value of the config key `key`: a path, a glob, or a list of them."""
    for path in find_files(key, patterns):
        reader = _READERS.get(path.suffix.lower())
        if reader is None:
            raise UserError(f"{key}: {path} should end in one of {', '.join(_READERS)}")
        try:
            for place, columns in reader(path):
                if not isinstance(columns, dict):
                    raise UserError(f"{path}, {place}: a row should be a JSON object, not {columns!r:.40}")
                yield Row(f"{path}, {place}", columns)
        except UnicodeDecodeError:
            raise UserError(f"{key}: {path} is not UTF-8 text; save it as UTF-8") from None
        except (OSError, pyarrow.ArrowException) as error:
            raise UserError(f"{key}: cannot read {path}: {error}") from None


def find_files(key: str, patterns: Any) -> Iterator[Path]:
    for pattern in patterns if isinstance(patterns, list) else [patterns]:
        path = Path(str(pattern)).expanduser()
        matches = [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))
        if not matches:
            raise UserError(f"{key}: no file matches {pattern}")
        yield from matches


def files_checksum(key: str, patterns: Any) -> str:
    """Return one checksum of the files' contents and order, whatever their names."""
    whole = hashlib.sha256()
    for path in find_files(key, patterns):
        if path.is_file():  # a pipe cannot be read again
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)  # never a whole row group at once
    rows = (row for chunk in file.iter_batches(4096, use_threads=False) for row in chunk.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """Read one array, or one object a line, under either suffix: `datasets` writes lines to .json."""
    with path.open(encoding="utf-8-sig") as lines:
        is_first = True
        for number, line in enumerate(lines, 1):
            if is_first and line.lstrip().startswith("["):
                rows = _decode(line + lines.read(), path, number)
                yield from ((f"row {index}", row) for index, row in enumerate(rows, 1))
            elif line.strip():
                is_first = False
                yield f"line {number}", _decode(line.rstrip(), path, number)


def _decode(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise UserError(f"{path}, {place}: not valid JSON near {near!r} ({error.msg})") from None
    except (ValueError, RecursionError) as error:  # past Python's limits on digits and nesting
        raise UserError(f"{path}, line {first_line}: cannot read this JSON: {error}") from None


_READERS = {".parquet": _parquet, ".jsonl": _json, ".json": _json}
