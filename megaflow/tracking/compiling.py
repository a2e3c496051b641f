"""Say what is being compiled. A worker's processes write it to the worker's log, and the driver follows the logs."""

import functools
import importlib.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from megaflow.internals.compilers import COMPILER_ENTRIES, CompilerEntry
from megaflow.tracking.console import duration, notice

# Not anchored at a line's start, where another process may have left a progress bar.
_LOG_LINE = re.compile(
    r"\[megaflow, thread (?P<thread>\d+)\] (?:compiling (?P<what>.+)|done in (?P<seconds>[\d.]+) s|note: (?P<note>.+))"
)
_READ_EVERY_S = 1
_REMIND_EVERY_S = 15
_QUIET_S = 10  # a pause this long ends a spell of compiling
_NAMED_WORKERS = 3


@functools.cache
def announce_compiling() -> None:
    """From now on, write a line to stderr as each compile in this process begins, and another as it ends.

    A kernel that comes from a cache writes nothing. This imports no compiler, and may be called before or after them.
    """
    awaited = set()
    for name in {entry.module for entry in COMPILER_ENTRIES}:
        if module := sys.modules.get(name):
            _instrument(module)
        else:
            awaited.add(name)
    sys.meta_path.insert(0, _InstrumentOnImport(awaited))


class _InstrumentOnImport:
    """An import hook that leaves the finding to the other hooks, and instruments each module once it has run."""

    def __init__(self, names: set[str]) -> None:
        self._awaited = names

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited.discard(name)  # or the search below would come back here
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._awaited.add(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_instrument(module: ModuleType) -> None:
            execute(module)
            _instrument(module)

        spec.loader.exec_module = execute_and_instrument  # type: ignore[method-assign]
        return spec


def _instrument(module: ModuleType) -> None:
    for entry in COMPILER_ENTRIES:
        if entry.module == module.__name__:
            *classes, name = entry.function.split(".")
            with suppress(AttributeError):  # another release of a compiler still works, though in silence
                owner = functools.reduce(getattr, classes, module)
                setattr(owner, name, _announcing(getattr(owner, name), entry))


class _ThreadState(threading.local):
    depth = 0  # of calls to compilers' functions
    began: float | None = None  # when the compile was announced


_this_thread = _ThreadState()


def _announcing(function: Callable[..., Any], entry: CompilerEntry) -> Callable[..., Any]:
    @functools.wraps(function)
    def announced(*arguments: Any, **options: Any) -> Any:
        if _this_thread.began is None and (what := _described(entry, arguments, options)):
            _this_thread.began = time.monotonic()
            _log(f"compiling {what}")
        _this_thread.depth += 1
        try:
            return function(*arguments, **options)
        finally:
            _this_thread.depth -= 1
            if _this_thread.depth == 0 and _this_thread.began is not None:
                _log(f"done in {time.monotonic() - _this_thread.began:.1f} s")
                _this_thread.began = None

    return announced


def _described(entry: CompilerEntry, arguments: tuple[Any, ...], options: dict[str, Any]) -> str | None:
    try:
        return entry.describe(*arguments, **options)
    except Exception:  # a call of an unforeseen form must still compile
        return f"a kernel in {entry.module}"


def note_on_kernels(line: str) -> None:
    """Have the console say this once, however many workers do."""
    _log(f"note: {line}")


def _log(text: str) -> None:
    # One write, since a worker's processes share its log.
    os.write(2, f"[megaflow, thread {threading.get_native_id()}] {text}\n".encode())


class _Compile(NamedTuple):
    worker: str
    what: str
    seen_at: float  # by the driver's clock


@dataclass
class _FollowedLog:
    worker: str
    path: Path
    bytes_read: int
    running: dict[str, _Compile] = field(default_factory=dict)  # by the thread that compiles

    def new_lines(self) -> list[str]:
        try:
            with self.path.open("rb") as log:
                log.seek(self.bytes_read)
                added = log.read()
        except OSError:  # the worker has not started yet
            return []
        whole_lines = added[: added.rfind(b"\n") + 1]
        self.bytes_read += len(whole_lines)
        return whole_lines.decode(errors="replace").splitlines()


class CompileNews:
    """Turns workers' logs into a few lines, however many workers and kernels there are.

    A spell of compiling gets one line when it is first seen, one every so often while it lasts, and one at its end.
    """

    def __init__(self) -> None:
        self._logs: dict[str, _FollowedLog] = {}
        self._finished: list[tuple[float, _Compile]] = []  # in this spell, each with its seconds
        self._began: float | None = None  # None between spells
        self._last_active = 0.0
        self._next_reminder = 0.0
        self._notes: list[str] = []

    @property
    def is_in_a_spell(self) -> bool:
        return self._began is not None

    def follow(self, worker: str, path: Path) -> None:
        """Follow a new worker's log from its present end. A worker of the same name is forgotten."""
        size = 0
        with suppress(OSError):
            size = path.stat().st_size
        self._logs[worker] = _FollowedLog(worker, path, size)

    def lines(self, now: float, is_last: bool = False) -> Iterator[str]:
        """Read what the logs have gained, and yield what there is to say at the time `now`."""
        finished_before = len(self._finished)
        notes_before = len(self._notes)
        logs = list(self._logs.values())
        for log in logs:
            self._read(log, now)
        yield from self._notes[notes_before:]
        running = [each for log in logs for each in log.running.values()]
        if running or len(self._finished) > finished_before:
            self._last_active = now
            if self._began is None:
                self._began = self._next_reminder = now
        if self._began is None:
            return
        if running and not is_last and now >= self._next_reminder:
            self._next_reminder = now + _REMIND_EVERY_S
            yield self._reminder(running, now, now - self._began)
        if is_last or now - self._last_active >= _QUIET_S:
            if self._finished:
                yield self._summary(self._last_active - self._began)
            self._finished = []
            self._began = None

    def _read(self, log: _FollowedLog, now: float) -> None:
        for line in filter(None, map(_LOG_LINE.search, log.new_lines())):
            if line["note"]:
                if line["note"] not in self._notes:
                    self._notes.append(line["note"])
            elif line["what"]:
                log.running[line["thread"]] = _Compile(log.worker, line["what"], now)
            elif ended := log.running.pop(line["thread"], None):
                self._finished.append((float(line["seconds"]), ended))

    def _reminder(self, running: list[_Compile], now: float, spell_s: float) -> str:
        oldest = min(running, key=lambda each: each.seen_at)
        line = f"{oldest.worker} is compiling {oldest.what}"
        if now > oldest.seen_at:
            line += f", for {duration(now - oldest.seen_at)} now"
        if others := len({each.worker for each in running}) - 1:
            line += f"; {others} more worker(s) are compiling"
        if self._finished and spell_s:
            line += f"; {self._kernels()} kernel(s) done in {duration(spell_s)}"
        return line

    def _summary(self, spell_s: float) -> str:
        longest_s, longest = max(self._finished)
        workers = list(dict.fromkeys(each.worker for _, each in self._finished))
        named = ", ".join(workers[:_NAMED_WORKERS])
        if len(workers) > _NAMED_WORKERS:
            named += f" and {len(workers) - _NAMED_WORKERS} more"
        total = duration(max(spell_s, longest_s))
        slowest = f"compiling {longest.what} took longest, {duration(longest_s)}"
        return f"{named} compiled {self._kernels()} kernel(s) in {total}; {slowest}"

    def _kernels(self) -> int:
        """Count a kernel once, though each rank compiles it."""
        return len({each.what for _, each in self._finished})


class CompileReporter:
    """Prints the news of the logs that it follows, from a thread of its own, until it is closed."""

    def __init__(self) -> None:
        self._news = CompileNews()
        self.follow = self._news.follow
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._report, name="compile-reporter", daemon=True)
        self._thread.start()

    @property
    def is_compiling(self) -> bool:
        return self._news.is_in_a_spell

    def close(self) -> None:
        self._is_closing.set()
        self._thread.join()

    def _report(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_closing.wait(_READ_EVERY_S)
            for line in self._news.lines(time.monotonic(), is_last):
                notice(line)
