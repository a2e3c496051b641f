"""Wait for workers' answers under a deadline, and name the one at fault if it fails, dies, freezes or hangs."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from megaflow.cluster.pools import Node, Pool
from megaflow.cluster.shell import WorkerFailure
from megaflow.errors import RunError, ray_reason

# A worker is frozen when the same process of it is stopped at two inspections running.
_INSPECT_EVERY_S = 15.0
_INSPECTION_DEADLINE_S = 10
# A rank's death makes its peers fail, and Ray may report them first.
_WAIT_FOR_CAUSE_S = 2
_FIRST_ERROR = re.compile(r"Traceback \(most recent|Fatal Python error|terminate called|crashed with exit code")
_LOG_LINES = 25
_NAMED_WORKERS = 8


@dataclass(eq=False)
class Member:
    """A worker, as the driver knows it."""

    title: str
    log: Path
    pool: Pool
    node: Node
    pid: int | None = None  # until it has started


class Deadline:
    """The time that some workers have for a piece of work. Meanwhile, it looks for frozen processes among them."""

    def __init__(self, members: Collection[Member], call: str, timeout_s: float) -> None:
        self._members = members
        self._call = call
        self._timeout_s = timeout_s
        self._began = self._inspected = time.monotonic()
        self._stopped: dict[Member, list[str]] = {}

    def check(self, silent: Collection[Member] = ()) -> None:
        """Raise if a worker is frozen, or the time is over. Then the `silent` ones are blamed, or else all."""
        is_late = time.monotonic() - self._began > self._timeout_s
        if is_late or time.monotonic() - self._inspected > _INSPECT_EVERY_S:
            before = self._stopped
            self._stopped = _in_state(self._members, psutil.STATUS_STOPPED)
            self._inspected = time.monotonic()
            for member, processes in self._stopped.items():
                if is_late or set(processes) & set(before.get(member, ())):
                    raise RunError(f"{member.title} is frozen: its process {processes[0]} is stopped. {_log(member)}")
        if is_late:
            raise RunError(_lateness(list(silent or self._members), self._call, self._timeout_s))


def watch(
    members: Mapping[Any, Member], call: str, timeout_s: float, is_needless: Callable[[], bool] = lambda: False
) -> dict[Any, Any]:
    """Return the result of each of Ray's references, or those that have come by the time that `is_needless`."""
    deadline = Deadline(members.values(), call, timeout_s)
    results: dict[Any, Any] = {}
    while pending := [ref for ref in members if ref not in results]:
        arrived = _arrivals(pending, 0.5)
        results |= arrived
        if any(member.pool.is_closed for member in members.values()):
            raise RunError(f"the run ended during the call {call!r}")
        if any(isinstance(result, WorkerFailure | ray.exceptions.RayError) for result in arrived.values()):
            results |= _arrivals([ref for ref in pending if ref not in arrived], _WAIT_FOR_CAUSE_S)
            raise RunError(_cause({member: results.get(ref) for ref, member in members.items()}))
        if len(arrived) == len(pending) or is_needless():
            break
        deadline.check([members[ref] for ref in pending if ref not in arrived])
    return results


def _arrivals(refs: list[Any], timeout_s: float) -> dict[Any, Any]:
    """Return the results that come within the time, with Ray's error in the place of a dead worker's."""
    arrived = {}
    for ref in ray.wait(refs, num_returns=len(refs), timeout=timeout_s)[0] if refs else ():
        try:
            arrived[ref] = ray.get(ref)
        except ray.exceptions.RayError as error:
            arrived[ref] = error
    return arrived


def _cause(results: Mapping[Member, Any]) -> str:
    """Return a death, or else the earliest exception."""
    dead = {member: error for member, error in results.items() if isinstance(error, ray.exceptions.RayError)}
    if not dead:
        failures = {member: result for member, result in results.items() if isinstance(result, WorkerFailure)}
        member = min(failures, key=lambda member: failures[member].time)
        return f"{member.title} failed (its log is {member.log}):\n{failures[member].traceback}"
    (member, error), *others = dead.items()
    lines = [f"{member.title} died. {_log(member)}", f"Ray says: {ray_reason(error)}"]
    if others:
        lines.append(f"So did {_titles([other for other, _ in others])}.")
    # A replica's first node dies with a scheduler on any of its nodes.
    bereaved = _in_state((other for other in results if other.node is not member.node), psutil.STATUS_ZOMBIE)
    lines += [f"{other.title} has lost its process {lost[0]}. {_log(other)}" for other, lost in bereaved.items()]
    return "\n".join(lines)


def _lateness(late: list[Member], call: str, timeout_s: float) -> str:
    _inspect(late, lambda member: member.node.inspector.show_stacks.remote(member.pid))
    return (
        f"{_titles(late)} did not answer the call {call!r} in trainer.call_timeout_s={timeout_s:g}. If the work is "
        f"just slow, raise that. Each one's log ends with where it was; the first is {late[0].log}"
    )


def _in_state(members: Iterable[Member], state: str) -> dict[Member, list[str]]:
    return _inspect(members, lambda member: member.node.inspector.in_state.remote(member.pid, state))


def _inspect(members: Iterable[Member], ask: Callable[[Member], Any]) -> dict[Member, list[str]]:
    """Return the answers that are not empty. A node that gives none is left to Ray, which soon declares it dead."""
    asked = {ask(member): member for member in members if member.pid}
    answers = _arrivals(list(asked), _INSPECTION_DEADLINE_S)
    return {asked[ref]: answer for ref, answer in answers.items() if isinstance(answer, list) and answer}


def _titles(members: list[Member]) -> str:
    more = f" and {len(members) - _NAMED_WORKERS} more" if len(members) > _NAMED_WORKERS else ""
    return ", ".join(member.title for member in members[:_NAMED_WORKERS]) + more


def _log(member: Member) -> str:
    """Return the first error since the worker started, and the end."""
    lines = []
    with suppress(OSError):
        lines = member.log.read_text(errors="replace").rpartition(f"{member.title}\n")[2].splitlines()
    if not lines:
        return f"Its log, {member.log}, has nothing to add."
    tail = max(len(lines) - _LOG_LINES, 0)
    first = next((number for number, line in enumerate(lines[:tail]) if _FIRST_ERROR.search(line)), tail)
    skipped = ["..."] if first + 2 * _LOG_LINES < tail else []
    shown = [*lines[first : min(first + 2 * _LOG_LINES, tail)], *skipped, *lines[tail:]]
    return "\n".join([f"Its log, {member.log}, has:", *shown])
