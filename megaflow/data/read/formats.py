"""Tell a data file's format by its name, and open those that hold text."""

import bz2
import gzip
import io
import json
import lzma
from pathlib import Path
from typing import IO, Any

TABLE_FORMATS = (".parquet", ".arrow")
TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def _open_zstandard(path: Path, mode: str) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".zst": _open_zstandard,
    ".zstd": _open_zstandard,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
KNOWN_ENDINGS = f"{', '.join(TABLE_FORMATS + TEXT_FORMATS)}; text may be compressed, as {', '.join(_OPENERS)}"


def format_of(path: Path) -> str | None:
    """Return the suffix that says how to read a file, or None if there is none."""
    suffix = path.suffix.lower()
    if suffix in _OPENERS:
        suffix = Path(path.stem).suffix.lower()
        return suffix if suffix in TEXT_FORMATS else None
    return suffix if suffix in TABLE_FORMATS + TEXT_FORMATS else None


def without_format(path: Path) -> Path:
    """Return a data file's path without the suffixes of its format and compression."""
    if path.suffix.lower() in _OPENERS:
        path = path.with_suffix("")
    return path.with_suffix("")


def open_text(path: Path, newline: str | None = None) -> IO[str]:
    """Open UTF-8, UTF-16 or UTF-32 text, which its first bytes tell apart."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    content = io.BufferedReader(opener(path, "rb"))
    return io.TextIOWrapper(content, encoding=json.detect_encoding(content.peek(4)[:4]), newline=newline)
