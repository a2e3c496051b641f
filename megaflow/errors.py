"""The failures that the command line reports without a traceback, and those that users' code can raise."""

from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the command, config or files. Exit status 2."""

    @property
    def faults(self) -> list[str]:
        return list(self.args)

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return f"{len(self.args)} problems:\n" + "\n".join(f"  - {fault}" for fault in self.args)


class RunError(Exception):
    """A run that had to stop, with the cause in its message. Exit status 1."""


class PolicyError(Exception):
    """Raise this in a reward, tool, environment or agent when the model's output is at fault.

    The response then ranks last, or a tool's caller is told the message. However often that happens, the run goes on.
    """


class InfrastructureError(Exception):
    """Raise this in a reward, tool, environment or agent when the model cannot have caused the failure.

    The response is then left out of training, and too many of those stop the run.
    """


def is_timeout(error: BaseException) -> bool:
    """Say whether an error is a timeout. `subprocess`, `requests` and others have classes of their own for that."""
    return any("Timeout" in kind.__name__ or "TimedOut" in kind.__name__ for kind in type(error).__mro__)


def ray_reason(error: Exception) -> str:
    """Return the cause in Ray's message. That is its last line, except in a kill for want of memory."""
    lines = str(error).strip().splitlines()
    return next((line for line in lines if "low on memory" in line), lines[-1])


def refuse(faults: Iterable[str]) -> None:
    """Report all the faults at once, if there are any."""
    if found := list(dict.fromkeys(faults)):
        raise UserError(*found)
