"""Rows that a program passes to `megaflow.train`. They become a file, and from there take the way of all data."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megaflow.errors import UserError


def save_rows(rows: Any, argument: str, folder: Path) -> Path:
    """Write a list of dicts, a `datasets.Dataset` or a data frame into a folder, and return the file.

    Its name has a checksum, so other rows never replace those of an earlier start.
    """
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise UserError(
            f"{argument} should be a list of dicts or a datasets.Dataset, not a {type(rows).__name__}. "
            "Of a DatasetDict, give one split"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as scratch:
        written = _write(rows, argument, Path(scratch))
        with written.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        target = folder / f"{argument}-{checksum[:12]}{written.suffix}"
        os.replace(written, target)
    return target


def _write(rows: Any, argument: str, folder: Path) -> Path:
    # A Dataset's transform applies only as its rows are read.
    has_transform = isinstance(getattr(rows, "format", None), dict) and rows.format["type"] == "custom"
    if hasattr(rows, "to_parquet") and not has_transform:
        rows.to_parquet(str(folder / "rows.parquet"))
        return folder / "rows.parquet"
    with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
        for index, row in enumerate(rows):
            file.write(_as_json(row, f"{argument}[{index}]") + "\n")
    return folder / "rows.jsonl"


def _as_json(row: Any, name: str) -> str:
    if not isinstance(row, Mapping):
        raise UserError(f"{name} should be a dict, such as {{'prompt': ...}}, not {row!r:.60}")
    try:
        return json.dumps(dict(row), default=_plain)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} cannot be saved as JSON: {error}") from None


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as arrays, tensors and their numbers have
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
