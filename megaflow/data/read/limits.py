"""The limits on a row's size and nesting, which keep a damaged file from stalling the reader."""

import gc
from typing import Any

MOST_ROW_BYTES = 256 * 2**20  # a coding task's tests can take tens of megabytes
MOST_NESTING = 64
MOST_LITERAL_ITEMS = 200_000  # Python's parser takes about a kilobyte for each
MOST_ARRAY_BYTES = 2**30  # of a JSON file that is one array, which is held in memory
MOST_MESSAGES = 10_000
TOO_LARGE = f"the row is larger than the limit of {MOST_ROW_BYTES // 2**20} MiB"
TOO_DEEP = f"lists and objects are nested deeper than the limit of {MOST_NESTING} levels"


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def is_too_deep(values: list[Any], levels: int = MOST_NESTING) -> bool:
    """Tell whether any of these decoded JSON values has more than `levels` of lists and objects."""
    for _ in range(levels):
        values = gc.get_referents(*values)  # what the containers hold, ten times as fast as by a comprehension
        if not values:
            return False
    return any(isinstance(value, dict | list) for value in values)
