"""A limit on the work of reading a config. A few lines of nested aliases or interpolations can expand without end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from megaflow.errors import UserError

_MOST_CPU_S = 5  # some twenty times what a shipped recipe takes
_AGAIN_S = 1


class _OutOfTime(BaseException):
    """It is no Exception, since one would pass for a single key's fault. Hydra may still raise another for it."""


@contextmanager
def limited_effort(subject: str) -> Iterator[None]:
    """Refuse a block that takes too much CPU time. A limit on size would miss interpolations and included files."""
    if threading.current_thread() is not threading.main_thread():  # only that one can have a signal
        yield
        return
    is_over = False

    def give_up(*_: object) -> None:
        nonlocal is_over
        is_over = True
        raise _OutOfTime

    handler = signal.signal(signal.SIGVTALRM, give_up)
    # It repeats, since Python drops an exception that is raised inside a finalizer.
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_S, _AGAIN_S)
    try:
        yield
    except (_OutOfTime, Exception):
        if not is_over:
            raise
        raise UserError(
            f"reading {subject} takes over {_MOST_CPU_S} s, so its YAML aliases or ${{...}} interpolations "
            "expand to too much; nest them less deeply"
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
