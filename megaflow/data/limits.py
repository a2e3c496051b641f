"""The limits on one row. They are far above any real row, and keep a damaged one from stalling the reader."""

MOST_ROW_BYTES = 256 * 2**20  # a coding task's tests can take tens of megabytes
MOST_NESTING = 64
MOST_MESSAGES = 10_000
