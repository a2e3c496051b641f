"""The two failures that the command line reports without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the command, config or files. Exit status 2."""


class RunError(Exception):
    """A run that had to stop, with the cause in its message. Exit status 1."""


def refuse(faults: Iterable[str]) -> None:
    """Report all the faults at once, if there are any."""
    found = list(dict.fromkeys(faults))
    if len(found) == 1:
        raise UserError(found[0])
    if found:
        raise UserError(f"{len(found)} problems:\n" + "\n".join(f"  - {fault}" for fault in found))
