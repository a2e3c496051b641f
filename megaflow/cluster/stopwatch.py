"""Add up the time for which something has been going on."""

import threading
import time


class Stopwatch:
    """Any thread may read it. Starting a running one, or stopping a stopped one, does nothing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._earlier_s = 0.0
        self._started: float | None = None

    @property
    def is_running(self) -> bool:
        return self._started is not None

    @property
    def seconds(self) -> float:
        with self._lock:
            return self._earlier_s + (0.0 if self._started is None else time.monotonic() - self._started)

    def start(self) -> None:
        with self._lock:
            self._started = self._started or time.monotonic()

    def stop(self) -> None:
        with self._lock:
            if self._started is not None:
                self._earlier_s += time.monotonic() - self._started
            self._started = None
