"""The Ray actor that scores. It has no async method, or Ray would run all of them off the main thread."""

import contextlib
import mmap
import os
import signal
import struct
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray

from megaflow.config.secrets import adopt_secrets, known_secrets, scrubbed, without_secrets
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.service.caller import SEVERAL, Caller
from megaflow.tracking.console import notice, printable

MOST_CHARACTERS = 20_000  # in a minute
_MINUTE_S = 60
_MARK = struct.Struct("qq")  # a chunk's number, and the call in it that is running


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


class DriverEnvironment(NamedTuple):
    """The driver's working directory and variables, which a user's code expects to find in a worker too."""

    folder: str
    environment: dict[str, str]  # for variables that the worker lacks
    overrides: dict[str, str]
    secrets: dict[str, str]

    @classmethod
    def of_driver(cls, overrides: dict[str, str]) -> "DriverEnvironment":
        inherited = {n: v for n, v in os.environ.items() if not n.startswith("RAY_") and "VISIBLE_DEVICES" not in n}
        return cls(os.getcwd(), inherited, overrides, known_secrets())

    def enter(self) -> None:
        """Make a worker's process look like the driver's."""
        os.environ.update(self.environment | dict(os.environ) | self.overrides)
        adopt_secrets(self.secrets)
        _outlive_sigterm()
        with contextlib.suppress(OSError):
            os.chdir(self.folder)


class RewardWorker:
    def locate(self, name: str) -> str:
        """Return this worker's node. It keeps a mark there, from which a successor learns which call it was lost in."""
        self._folder = worker_folder(name)
        self._folder.mkdir(parents=True)
        (self._folder / "mark").write_bytes(_MARK.pack(-1, SEVERAL))
        with (self._folder / "mark").open("r+b") as file:
            self._mark = mmap.mmap(file.fileno(), 0)
        return str(ray.get_runtime_context().get_node_id())

    def running_call(self, predecessor: str, chunk: int) -> int | None:
        with contextlib.suppress(OSError, struct.error):
            marked_chunk, index = _MARK.unpack((worker_folder(predecessor) / "mark").read_bytes())
            if marked_chunk == chunk and index != SEVERAL:
                return int(index)
        return None

    def start(self, reward: RewardFunction, tokenizer: Any, driver_environment: DriverEnvironment) -> str | None:
        """Load the reward. If that fails, return why."""
        driver_environment.enter()
        sys.stdout = sys.stderr = self._printed = (self._folder / "printed").open("a+", errors="backslashreplace")
        try:
            for source in filter(None, (reward.source, reward.manager_source)):
                source.unpack_neighbours(self._folder)
            self._caller = Caller(reward, tokenizer)
        except BaseException:
            return scrubbed(traceback.format_exc().strip())
        self._take_printed()  # the driver has shown what the files print on import
        return None

    def score(self, chunk: int, tasks: list[Any]) -> tuple[list[Any], str]:
        """Return the outcomes of the first tasks, and what they printed."""
        outcomes = self._caller.run(tasks, partial(_MARK.pack_into, self._mark, 0, chunk))
        return without_secrets(outcomes), self._take_printed()

    def _take_printed(self) -> str:
        self._printed.seek(0)
        printed = self._printed.read(2 * MOST_CHARACTERS)  # more than is shown, so that no secret is split
        self._printed.truncate(0)
        return scrubbed(printed)


def _outlive_sigterm() -> None:
    """Our Ray nodes block it, so that a preempted run can save. A reward's own subprocesses must not inherit that."""
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def worker_folder(name: str) -> Path:
    """Return a place for a worker's own files, on its node, which goes when the Ray session does."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), "megaflow-rewards", name)
