"""The limits on one row. They are far above any real row, and keep a damaged one from stalling the reader."""

from typing import Any

from megaflow.errors import UserError

MOST_ROW_BYTES = 256 * 2**20  # a coding task's tests can take tens of megabytes
MOST_NESTING = 64
MOST_MESSAGES = 10_000


def check_nesting(value: Any) -> None:
    """Refuse lists and objects that lie too deep within each other."""
    level = [value]
    for _ in range(MOST_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise UserError(f"lists and objects are nested deeper than the limit of {MOST_NESTING} levels")
