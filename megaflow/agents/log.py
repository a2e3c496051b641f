"""An agent worker's log, which holds no secret and has a limited size.

All that the worker and its children print goes through a small process of its own. A thread would lose the last lines
of a worker that crashes, and would stand still while users' code holds the GIL.
"""

import io
import json
import logging
import os
import subprocess
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

from megaflow.config.secrets import adopt_secrets, known_secrets, scrubbed

_MOST_BYTES = 4 << 20  # of the log, and of the one before it
_LONGEST_LINE = 1 << 16
_LONGEST_SECRET = 4096


def print_to(log: Path) -> subprocess.Popen[bytes]:
    """Send this process's output to the log from now on. The writer ends when the last of its senders has."""
    writer = subprocess.Popen([sys.executable, "-m", __name__, log], stdin=subprocess.PIPE)
    assert writer.stdin
    writer.stdin.write(json.dumps(known_secrets()).encode() + b"\n")
    writer.stdin.flush()
    os.dup2(writer.stdin.fileno(), 1)
    os.dup2(writer.stdin.fileno(), 2)
    return writer


def _write(log: str) -> None:
    source = io.BufferedReader(io.FileIO(0), _LONGEST_LINE)
    adopt_secrets(json.loads(source.readline()))
    file = RotatingFileHandler(log, maxBytes=_MOST_BYTES, backupCount=1, encoding="utf-8")
    while lines := source.read1():
        if not lines.endswith(b"\n"):  # only whole lines are searched, since a secret may lie across two reads
            lines += source.readline(_LONGEST_LINE)
        text = scrubbed(lines.decode(errors="replace")).removesuffix("\n")
        if not lines.endswith(b"\n") and len(lines) > _LONGEST_LINE:
            text = f"{text[:-_LONGEST_SECRET]} [the rest of the line is left out]"
            while lines and not lines.endswith(b"\n"):
                lines = source.readline(_LONGEST_LINE)
        file.emit(logging.makeLogRecord({"msg": text}))


if __name__ == "__main__":
    _write(sys.argv[1])
