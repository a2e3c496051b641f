"""The formats of data files, how to open those that hold text, and the limits on a row."""

import bz2
import gc
import gzip
import io
import json
import lzma
from pathlib import Path
from typing import IO, Any

TABLE_FORMATS = (".parquet", ".arrow")
TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")

MOST_ROW_BYTES = 256 * 2**20  # a coding task's tests can take tens of megabytes
MOST_NESTING = 64
MOST_LITERAL_ITEMS = 200_000  # Python's parser takes about a kilobyte for each
MOST_ARRAY_BYTES = 2**30  # of a JSON file that is one array, which is held in memory
MOST_MESSAGES = 10_000
TOO_LARGE = f"the row is larger than the limit of {MOST_ROW_BYTES // 2**20} MiB"
TOO_DEEP = f"lists and objects are nested deeper than the limit of {MOST_NESTING} levels"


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


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def is_too_deep(values: list[Any], levels: int = MOST_NESTING) -> bool:
    """Tell whether any of these decoded JSON values has more than `levels` of lists and objects."""
    for _ in range(levels):
        values = gc.get_referents(*values)  # what the containers hold, ten times as fast as by a comprehension
        if not values:
            return False
    return any(isinstance(value, dict | list) for value in values)
