"""The two failures that the command line reports without a traceback, and their wording."""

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


def ray_reason(error: Exception) -> str:
    """Return the cause in Ray's message. That is its last line, except in a kill for want of memory."""
    lines = str(error).strip().splitlines()
    return next((line for line in lines if "low on memory" in line), lines[-1])


def refuse(faults: Iterable[str]) -> None:
    """Report all the faults at once, if there are any."""
    if found := list(dict.fromkeys(faults)):
        raise UserError(*found)
