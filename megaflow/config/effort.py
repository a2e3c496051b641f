"""A limit on the work of reading a config. A few lines of nested aliases or interpolations can expand without end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from megaflow.errors import UserError

_MOST_CPU_S = 5  # some twenty times what a shipped recipe takes


class _OutOfTime(BaseException):
    """It is no Exception, since one would pass for a single key's fault. Hydra may still raise another for it."""


def _give_up(*_: object) -> None:
    raise _OutOfTime


@contextmanager
def limited_effort(subject: str) -> Iterator[None]:
    """Hydra reads included files itself, so this limits the processor's time and not the size of what is read."""
    if threading.current_thread() is not threading.main_thread():  # only that one can have a signal
        yield
        return
    handler = signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_CPU_S)
    try:
        yield
    except (_OutOfTime, Exception):
        if signal.getitimer(signal.ITIMER_VIRTUAL)[0]:  # there is time left, so this is a failure of another kind
            raise
        raise UserError(
            f"reading {subject} takes over {_MOST_CPU_S} s, so its YAML aliases or ${{...}} interpolations "
            "expand to too much; nest them less deeply"
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
