"""A command's failure, as a message and an exit status."""

import sys
import traceback
from collections.abc import Callable

from megaflow.config.secrets import hiding_secrets, scrubbed, without_secrets
from megaflow.errors import RunError, UserError
from megaflow.tracking.console import printable


def exit_status(command: Callable[[], int | None]) -> int:
    sys.excepthook = _show_traceback
    try:
        with hiding_secrets():
            return command() or 0
    except (UserError, RunError) as error:
        print(printable(without_secrets(f"megaflow: {error}")), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("megaflow: interrupted", file=sys.stderr)
        return 130


def _show_traceback(kind: type[BaseException], error: BaseException, frames: object) -> None:
    """An exception of a user's flow may quote a secret."""
    sys.stderr.write(printable(scrubbed("".join(traceback.format_exception(error)))))
