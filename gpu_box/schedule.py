"""Run commands in their order within a time limit, several at once unless one is timed, and leave no process behind."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

from gpu_box import ROOT
from gpu_box.results import Result, Results, State

FINDING = "result: "  # a line of a part's output that begins with this goes into its result
PART_FOLDER = "GPU_BOX_PART_FOLDER"  # a variable that names the part's folder among the results
_KEPT_FILES = ("*.log", "metrics.jsonl", "config.yaml")
_SHOWN_LINES = 6  # of a failed part's output
_POLL_S = 0.1
_CLEAN_UP_S = 10  # a run's Ray node removes its processes and files once the run has died
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Part:
    name: str
    about: str
    command: Sequence[str]  # runs in the project's root, and passes if its status is 0
    is_timed: bool = False
    findings: str = f"^{FINDING}(.*)"  # picks the lines of its output that go into its result


class _Running:
    """A part's process, with a session and a temporary folder of its own."""

    def __init__(self, part: Part, results: Results, setting: str) -> None:
        self.part = part
        self._results = results
        self._setting = setting
        self._tries = results.tries(part.name) + 1
        self._log = results.log(part.name)
        self._log.parent.mkdir(parents=True, exist_ok=True)
        if self._log.exists():
            self._log.rename(self._log.with_name(f"output-{self._tries - 1}.log"))
        results.record(part.name, Result(tries=self._tries, setting=setting))
        self._scratch = Path(tempfile.mkdtemp(prefix="mf-"))
        environment = os.environ | {"TMPDIR": str(self._scratch), PART_FOLDER: str(self._log.parent)}
        environment["PYTHONUNBUFFERED"] = "1"
        environment.pop("RAY_ADDRESS", None)  # the question is about this machine
        self._began = time.monotonic()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                part.command,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def end(self, state: State, reason: str = "") -> None:
        """End what is left of the part, and write and print its result."""
        seconds = round(self.seconds, 1)
        self.kill()
        output = self._log.read_text(errors="replace")
        findings = re.findall(self.part.findings, output, re.MULTILINE)
        if reason:
            findings.append(reason)
        if state == "failed":
            findings += output.strip().splitlines()[-_SHOWN_LINES:]
        self._results.record(self.part.name, Result(state, self._tries, seconds, findings, self._setting))
        self._keep_logs()
        shutil.rmtree(self._scratch, ignore_errors=True)
        print(f"{state:<11}{self.part.name} ({seconds:.0f} s)", *findings, sep="\n" + " " * 13, flush=True)

    def _keep_logs(self) -> None:
        """Copy the logs and metrics of its runs. Their models and checkpoints are too large to keep."""
        for pattern in _KEPT_FILES:
            with suppress(OSError):  # a Ray node may be removing its own folder
                for path in list(self._scratch.rglob(pattern)):
                    copy = self._log.parent / path.relative_to(self._scratch)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, copy)


class Schedule:
    """Takes over this process's signals and all of its children."""

    def __init__(self, results: Results, jobs: int, seconds: float, part_seconds: float, setting: str = "") -> None:
        self.signal: int | None = None  # that ended it early
        self._results = results
        self._jobs = jobs
        self._deadline = time.monotonic() + seconds
        self._part_seconds = part_seconds
        self._setting = setting
        self._running: list[_Running] = []

    def run(self, parts: Sequence[Part]) -> None:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._receive)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a part's orphans become our children
        waiting = list(parts)
        try:
            while (waiting or self._running) and self.signal is None and time.monotonic() < self._deadline:
                if waiting and self._has_room_for(waiting[0]):
                    self._start(waiting.pop(0))
                else:
                    time.sleep(_POLL_S)
                    self._end_finished()
            self._end_finished()
        finally:
            for running in self._running:  # all at once, before anything that can fail
                running.kill()
            _end_orphans()
            for running in self._running:
                running.end("unfinished")

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.signal = number

    def _has_room_for(self, part: Part) -> bool:
        if part.is_timed or any(running.part.is_timed for running in self._running):
            return not self._running
        return len(self._running) < self._jobs

    def _start(self, part: Part) -> None:
        if not self._running:  # nothing may be left on the card, where it would slow a timed part
            _end_orphans()
        self._running.append(_Running(part, self._results, self._setting))
        print(f"{'started':<11}{part.name}", flush=True)

    def _end_finished(self) -> None:
        for running in list(self._running):
            status = running.process.poll()
            if status is None and running.seconds < self._part_seconds:
                continue
            self._running.remove(running)
            if status is None:
                running.end("failed", "it took longer than --part-minutes")
            elif status:
                running.end("failed", f"it ended with status {status}")
            else:
                running.end("passed")


def _end_orphans() -> None:
    """Give what the parts have left time to clean up after itself, and then kill it."""
    this = psutil.Process()
    psutil.wait_procs(this.children(recursive=True), timeout=_CLEAN_UP_S)
    give_up = time.monotonic() + _CLEAN_UP_S  # a process that is stuck in the driver cannot be killed
    while (left := this.children(recursive=True)) and time.monotonic() < give_up:
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=_POLL_S)
