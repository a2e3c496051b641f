"""The metric names that each kind of run had in a release. The tests that make those runs call this."""

import json
from pathlib import Path

RELEASED = json.loads(Path(__file__).with_name("metrics.json").read_text())


def assert_has_released_metrics(kind, rows):
    assert set(RELEASED[kind]) <= {name for row in rows for name in row}
