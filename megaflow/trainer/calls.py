"""A program need not wait for each of its calls to the trainer, so their failures are tracked until it has seen one."""

from concurrent.futures import Future
from functools import partial

from megaflow.errors import RunError
from megaflow.tracking.console import notice


class _Call[Result](Future[Result]):
    is_read = False

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_read = True
        return error


class FailedCalls:
    def __init__(self) -> None:
        self._failed: list[tuple[_Call, BaseException]] = []

    @property
    def unseen(self) -> BaseException | None:
        """Return the first failure since the last one that the program has read."""
        first = None
        for call, error in self._failed:
            first = None if call.is_read else first or error
        return first

    def watch[Result](self, work: Future[Result]) -> Future[Result]:
        """Return the future that the program gets."""
        call: _Call[Result] = _Call()
        call.set_running_or_notify_cancel()  # later calls count on this one, so it cannot be cancelled
        work.add_done_callback(partial(self._pass_on, call))
        return call

    def _pass_on(self, call: _Call, work: Future) -> None:
        if work.cancelled():
            call.set_exception(RunError("the cluster was closed before this call ran"))
        elif error := work.exception():
            if self.unseen is None:
                notice(f"a call to the trainer has failed: {error}")
            self._failed.append((call, error))
            call.set_exception(error)
        else:
            call.set_result(work.result())
