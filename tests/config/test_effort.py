"""The limit on the work of reading a config."""

import time
from contextlib import suppress

import pytest

from megaflow.config import effort
from megaflow.errors import UserError

pytestmark = pytest.mark.quick


def work_for(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(10_000))


def test_the_limit_holds_though_its_first_signal_is_swallowed(monkeypatch):
    monkeypatch.setattr(effort, "_MOST_CPU_S", 0.05)
    with pytest.raises(UserError, match="takes over"), effort.limited_effort("it"):
        with suppress(BaseException):  # as in a finalizer
            work_for(5)
        work_for(5)
