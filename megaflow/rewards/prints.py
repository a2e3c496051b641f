"""Show what a reward's code prints, which often holds a model's text, without letting it take over the terminal."""

import sys
import threading
import time

from megaflow.tracking.console import notice, printable

MOST_CHARACTERS = 20_000  # in a minute
_MINUTE_S = 60


class Prints:
    def __init__(self, section: str) -> None:
        self._section = section
        self._lock = threading.Lock()
        self._minute_began = time.monotonic()
        self._characters = 0  # printed since then, shown or not

    def show(self, text: str) -> None:
        with self._lock:
            if time.monotonic() - self._minute_began > _MINUTE_S:
                self._minute_began = time.monotonic()
                self._characters = 0
            room = MOST_CHARACTERS - self._characters
            self._characters += len(text)
            sys.stderr.write(printable(text[: max(room, 0)]))
            if 0 <= room < len(text):
                sys.stderr.write("\n")
                notice(
                    f"the {self._section} printed over {MOST_CHARACTERS} characters in a minute; the rest is not shown"
                )
