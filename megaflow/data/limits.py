"""The limits on a row and on an array of rows. They keep a damaged file from stalling the reader."""

MOST_ROW_BYTES = 256 * 2**20  # a coding task's tests can take tens of megabytes
MOST_NESTING = 64
MOST_LITERAL_ITEMS = 200_000  # Python's parser takes about a kilobyte for each
MOST_ARRAY_BYTES = 2**30  # of a JSON file that is one array, which is held in memory
MOST_MESSAGES = 10_000
