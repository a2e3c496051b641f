"""A command's failure, as a message and an exit status."""

import sys
from collections.abc import Callable

from megaflow.errors import RunError, UserError
from megaflow.tracking.console import printable


def exit_status(command: Callable[[], int | None]) -> int:
    try:
        return command() or 0
    except (UserError, RunError) as error:
        print(printable(f"megaflow: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("megaflow: interrupted", file=sys.stderr)
        return 130
