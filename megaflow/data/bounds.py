"""Hold rows to the limits on size and nesting, cheaply enough to do so for every row."""

import gc
from typing import Any

from megaflow.data.limits import MOST_NESTING, MOST_ROW_BYTES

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
