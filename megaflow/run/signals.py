"""Turn Ctrl-C, SIGTERM and Slurm's warning into a save at the end of the step."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
_ECHO_S = 2  # one scancel reaches the driver directly, and again through each process above it
_SAVE_S = 300


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        # Unless this holds, Ctrl-C and SIGTERM stop the run at once.
        self.can_wait_for_step: Callable[[], bool] = lambda: False
        self._was_interrupted = False
        self._last_interrupt = -math.inf

    def __call__(self) -> bool:
        return self.signal is not None

    def pass_on(self) -> None:
        """Raise as the signal would have. The run is saved by now, but it is not finished."""
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            raise SystemExit(128 + self.signal)  # a shell's status for that signal

    def receive(self, number: int, frame: FrameType | None) -> None:
        """Handle a signal.

        A warning always waits for a step, so that a job that is warned during set-up still gets somewhere.
        """
        if number == signal.SIGINT and "SLURM_JOB_ID" in os.environ and not os.isatty(0):
            if time.monotonic() - self._last_interrupt < _ECHO_S:
                return
            self._last_interrupt = time.monotonic()
        if number == signal.SIGINT and (self._was_interrupted or not self.can_wait_for_step()):
            raise KeyboardInterrupt
        if number == signal.SIGTERM and not self.can_wait_for_step():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT or self.signal is None:
            self.signal = number
            self._was_interrupted = number == signal.SIGINT
            hurry = "; Ctrl-C again stops at once" if self._was_interrupted else ""
            # Not print, which the signal may have interrupted.
            os.write(2, f"note: {signal.Signals(number).name}: saving and stopping after this step{hurry}\n".encode())


def warn_before_time_runs_out(longest_step_s: float, longest_save_s: float = 0) -> None:
    """Ask a Slurm job to stop in time, where a step may be longer than the notice that Slurm gives."""
    saving_s = 2 * longest_save_s  # the last save may have to wait for the one before it
    needed_s = 1.25 * longest_step_s + max(min(longest_step_s, _SAVE_S), saving_s)
    if time.time() + needed_s > float(os.environ.get("MEGAFLOW_JOB_END", math.inf)):
        signal.raise_signal(signal.SIGUSR1)


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Handle the signals for the length of the block. Only the main thread can, so any other leaves them alone."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    before = {number: signal.signal(number, request.receive) for number in _SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)  # a launcher holds the warning back until now
    try:
        yield request
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in before.items():
            signal.signal(number, handler)
