"""What verl's tool files and agent loops import, so that they run with no verl installed."""
