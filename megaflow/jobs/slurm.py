"""A Slurm job's batch step: start one task on each node, lead them through the run, and requeue it if it was stopped.

With a container, this runs outside it on the host's Python, so it keeps to the standard library of 3.9.
"""

from __future__ import annotations

import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

# Begins a task's report, among the driver's output. Orders go the other way, on srun's stdin, which every task gets.
REPORT = "\x1emegaflow "
SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGINT
_READY_DEADLINE_S = 600
_END_DEADLINE_S = 120
_SLURM_DEADLINE_S = 120
_SAVED = 128 + signal.SIGTERM, 128 + signal.SIGUSR1


def main(words: list[str]) -> int:
    """Run a megaflow command, given as its `words`, in this job's allocation. Return its exit status."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None:  # the script was run by hand, as a trial
        os.execv(sys.executable, [sys.executable, "-m", "megaflow", *words])
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # to scontrol, the last task's own id means the whole array
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    crew = _Crew()
    nodes = _slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    record = Path(f".megaflow-job-{job}").absolute()
    restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
    if restarts == "0":  # Slurm reuses job ids
        record.unlink(missing_ok=True)
    environment = dict(os.environ, MEGAFLOW_JOB_RECORD=str(record))
    if (end := _field(_slurm("env", "SLURM_TIME_FORMAT=%s", "scontrol", "show", "job", job), "EndTime")).isdigit():
        environment["MEGAFLOW_JOB_END"] = end
    environment.pop("RAY_ADDRESS", None)  # the submitting shell's, for another cluster
    if len(nodes) > 1:
        peer = _field(_slurm("scontrol", "show", "node", nodes[1]), "NodeAddr")
        environment.update(MEGAFLOW_JOB_PEER=peer, RAY_AUTH_TOKEN=secrets.token_hex(32))

    status = crew.run(srun_command(with_nodes(words, len(nodes)), len(nodes)), environment, nodes)
    description = _slurm("scontrol", "show", "job", job) if status else ""
    if words[0] == "train" and should_requeue(status, description):
        _say(f"requeueing job {job}")
        _slurm("scontrol", "requeue", job)
    elif not status or _field(description, "Restarts") == restarts:  # otherwise Slurm itself is requeueing it
        record.unlink(missing_ok=True)
    return 128 - status if status < 0 else status


def with_nodes(words: list[str], nodes: int) -> list[str]:
    """Fit the config to the allocation.

    The allocation's size holds over the recipe's, but not over the command line's.
    """
    # The nodes of verl's other pools come on top of the trainer's, so with those the allocation is not the trainer's.
    sets_nodes = re.compile(r"\+*(trainer|distillation|(actor_rollout_ref\.)?rollout)(\.|=\{.*\b)nnodes\b(?![=:]0)")
    is_given = any(map(sets_nodes.match, words))
    if nodes == 1 or is_given or words[0] not in ("train", "generate"):
        return words
    return [*words, f"trainer.nnodes={nodes}"]


def srun_command(words: list[str], nodes: int) -> list[str]:
    container = shlex.split(os.environ.get("MEGAFLOW_CONTAINER", ""))
    sizes = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole", "--cpu-bind=none"]
    options = ["--export=ALL", "--mpi=none", "--input=all", "--kill-on-bad-exit=1", "--wait=0"]
    python = "python3" if container else sys.executable
    return ["srun", *sizes, *options, *container, python, "-P", "-m", "megaflow.jobs.slurm_task", *words]


def should_requeue(status: int, description: str) -> bool:
    """Say whether to requeue a stopped job.

    scancel sends SIGTERM too, and must be final. A job whose time ran out before a save would never finish.
    """
    if _field(description, "JobState") == "RUNNING":
        return status in (*_SAVED, -signal.SIGTERM)
    return status in _SAVED and _field(description, "Reason") == "TimeLimit"


class _Crew:
    """The tasks, as the batch step sees them."""

    def __init__(self) -> None:
        self._orders_out, self._orders_in = os.pipe()
        self._status: int | None = None
        for number in SIGNALS:
            signal.signal(number, lambda number, _: self._order(f"signal {number}"))
        if os.environ.pop("MEGAFLOW_JOB_WARNED", None):
            self._order(f"signal {signal.SIGUSR1.value}")

    def run(self, command: list[str], environment: dict[str, str], nodes: list[str]) -> int:
        """Return the driver's status, or srun's if it never got that far."""
        self._srun = subprocess.Popen(
            command, env=environment, stdin=self._orders_out, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._srun.stdout
        awaited = set(nodes)
        deadline = self._end_after(_READY_DEADLINE_S, "start", awaited)
        for line in self._srun.stdout:
            output, _, report = line.partition(REPORT.encode())
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
            kind, _, value = report.decode().strip().partition(" ")
            if kind == "head":
                self._order(f"join {value}")
            elif kind == "ready" and self._status is None:
                awaited.discard(value)
                if not awaited:
                    deadline.cancel()
                    self._order("run")
            elif kind == "exit" and self._status is None:
                self._status = int(value)
                deadline.cancel()
                deadline = self._end_after(_END_DEADLINE_S, "end", set(nodes))
                self._order("end")
        deadline.cancel()
        lost = self._srun.wait() or 1
        return lost if self._status is None else self._status

    def _order(self, line: str) -> None:
        with suppress(OSError):
            os.write(self._orders_in, f"{line}\n".encode())

    def _end_after(self, seconds: float, deed: str, nodes: set[str]) -> threading.Timer:
        def give_up() -> None:
            _say(f"{', '.join(sorted(nodes))} did not {deed} in {seconds:g} s")
            self._status = 1 if self._status is None else self._status
            self._srun.terminate()

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        return timer


def _slurm(*command: str) -> str:
    """Run a command of Slurm's. A busy controller turns a request away now and then."""
    deadline = time.monotonic() + _SLURM_DEADLINE_S
    while True:
        try:
            return subprocess.check_output(command, text=True, timeout=_SLURM_DEADLINE_S)
        except (subprocess.SubprocessError, OSError) as error:
            if isinstance(error, OSError) or time.monotonic() > deadline:
                raise SystemExit(f"megaflow: {error}") from None
            time.sleep(5)


def _field(description: str, name: str) -> str:
    """Return a field of what scontrol shows, whose first line is left out, since a job's name there may be any text."""
    found = re.search(rf"^ +(?:\w+=\S* )*?{name}=(\S*)", description, re.MULTILINE)
    return found[1] if found else ""


def _say(line: str) -> None:
    print(f"megaflow: {line}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
