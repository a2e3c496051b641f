"""A queue of reward calls, served in chunks by Ray workers. A worker that hangs or dies is killed and replaced."""

import itertools
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from megaflow.algorithms.failures import ERROR
from megaflow.errors import RunError, ray_reason
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.service.worker import SLICE_S, DriverEnvironment, Prints, RewardWorker, overdue
from megaflow.rewards.verdicts import Failure

_POLL_S = 0.1
_TRAVEL_S = 1.0  # for a chunk to reach its worker and the outcomes to return
_START_DEADLINE_S = 300
_START_ATTEMPTS = 2
_MOST_WORKERS = 32  # unless the config says how many
_LARGEST_CHUNK = 4096
_BACKLOG_S = 0.5  # calls that have waited for this long are worth more workers
_LOSSES_A_CALL = 2  # one lost worker may be chance


class Lost(Exception):
    """The worker is dead, or without a cause overdue."""

    def __init__(self, cause: str | None) -> None:
        self.cause = cause


class Handle:
    def __init__(self, reward: RewardFunction, while_waiting: Callable[[], None]) -> None:
        self._reward = reward
        self._while_waiting = while_waiting
        self._actor: Any = None
        self._scheduling: Any = "SPREAD"
        self._name = self._predecessor = ""

    def start(self, tokenizer: Any, driver_environment: DriverEnvironment) -> None:
        """Start a worker in the place of the one before, if any, and on its node."""
        self._predecessor = self._name
        for _ in range(_START_ATTEMPTS):
            self.kill()
            self._name = uuid.uuid4().hex
            self._actor = ray.remote(RewardWorker).options(num_cpus=0, scheduling_strategy=self._scheduling).remote()
            try:
                node = self._call("locate", _START_DEADLINE_S, self._name)
                self._scheduling = NodeAffinitySchedulingStrategy(node, soft=True)
                fault = self._call("start", _START_DEADLINE_S, self._reward, tokenizer, driver_environment)
                break
            except Lost as loss:
                fault = loss.cause or f"it did not answer in {_START_DEADLINE_S} s"
        if fault:
            raise RunError(f"a {self._reward.section} worker could not start: {fault}")

    def score(self, chunk: int, tasks: list[Any]) -> tuple[list[Any], str]:
        outcomes, printed = self._call("score", SLICE_S + self._reward.timeout_s + _TRAVEL_S, chunk, tasks)
        return outcomes, printed

    def call_lost_in(self, chunk: int) -> int | None:
        """Return which of the chunk's calls the worker before this one was running, if that is known."""
        try:
            index: int | None = self._call("running_call", _START_DEADLINE_S, self._predecessor, chunk)
        except Lost:  # the next chunk will find that out again
            return None
        return index

    def kill(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None

    def _call(self, method: str, deadline_s: float, *arguments: Any) -> Any:
        reply = getattr(self._actor, method).remote(*arguments)
        sent = time.monotonic()
        while True:
            self._while_waiting()
            is_overdue = time.monotonic() - sent > deadline_s  # before the last look, in case the driver was paused
            try:
                return ray.get(reply, timeout=_POLL_S)
            except ray.exceptions.GetTimeoutError:
                if is_overdue:
                    raise Lost(None) from None
            except ray.exceptions.RayError as error:
                raise Lost(ray_reason(error)) from None


@dataclass(eq=False)
class _Job:
    tasks: Sequence[Any]
    on_failure: Callable[[int, Failure], None]
    outcomes: list[Any]
    left: int
    future: Future[list[Any]] = field(default_factory=Future)
    losses: dict[int, int] = field(default_factory=dict)


type _Entry = tuple[_Job, int]


class _Closed(Exception):
    pass


class RewardPool:
    def __init__(self, reward: RewardFunction, tokenizer: Any, environment: dict[str, str]) -> None:
        self._reward = reward
        self._tokenizer = tokenizer if reward.manager_source else None
        self._prints = Prints(reward.section)
        self._driver_environment = DriverEnvironment.of_driver(environment)
        cpus = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        self.most_workers = reward.config.num_workers or min(cpus, _MOST_WORKERS)
        self._changed = threading.Condition()
        self._queue: deque[_Entry] = deque()
        self._suspects: deque[_Entry] = deque()  # sent one at a time, so that the next loss has an owner
        self._jobs: set[_Job] = set()
        self._threads: list[threading.Thread] = []
        self._is_up = False
        self._waiting_since = time.monotonic()
        self._ended: BaseException | None = None
        with self._changed:
            self._add_workers(reward.config.num_workers or 1)

    def submit(self, tasks: Sequence[Any], on_failure: Callable[[int, Failure], None]) -> Future[list[Any]]:
        """Return each task's outcome. `on_failure` hears of a failed one at once, and ends the job by raising."""
        job = _Job(tasks, on_failure, [None] * len(tasks), len(tasks))
        with self._changed:
            if self._ended:
                raise self._ended
            if not self._queue:
                self._waiting_since = time.monotonic()
            self._jobs.add(job)
            self._queue.extend(zip(itertools.repeat(job), range(len(tasks))))
            self._settle(job)
            self._changed.notify_all()
        return job.future

    def close(self) -> None:
        self._end(RunError(f"the {self._reward.section} workers were stopped"))
        for thread in self._threads:
            thread.join()

    def _add_workers(self, count: int) -> None:
        for _ in range(min(count, self.most_workers - len(self._threads))):
            self._threads.append(threading.Thread(target=self._serve, name="reward-worker", daemon=True))
            self._threads[-1].start()

    def _serve(self) -> None:
        """Feed one worker and its successors, in a thread of their own."""
        worker = Handle(self._reward, self._look_around)
        try:
            self._start(worker)
            size = self._next_size(8)
            for number in itertools.count():
                chunk = self._take(size)
                try:
                    outcomes, printed = worker.score(number, [job.tasks[index] for job, index in chunk])
                except Lost as loss:
                    self._replace(worker, number, chunk, loss)
                    continue
                self._prints.show(printed)
                self._record(chunk, outcomes)
                size = self._next_size(len(outcomes) if len(outcomes) < len(chunk) else max(len(chunk), size // 2))
        except _Closed:
            pass
        except BaseException as error:
            self._end(error)
        finally:
            worker.kill()

    def _next_size(self, done: int) -> int:
        if self._reward.takes_whole_batch:
            return 1
        return self._reward.config.max_concurrent if self._reward.is_async else min(2 * done, _LARGEST_CHUNK)

    def _start(self, worker: Handle) -> None:
        worker.start(self._tokenizer, self._driver_environment)
        self._is_up = True
        self._waiting_since = time.monotonic()

    def _replace(self, worker: Handle, number: int, chunk: list[_Entry], loss: Lost) -> None:
        self._start(worker)
        running = worker.call_lost_in(number)
        with self._changed:
            blamed = chunk if running is None else [chunk.pop(running)]
            self._record([] if running is None else chunk, [])
            for job, index in blamed:
                job.losses[index] = job.losses.get(index, 0) + 1
                if running is not None and loss.cause is None:
                    self._record([(job, index)], [overdue(self._reward)])
                elif job.losses[index] >= _LOSSES_A_CALL and len(blamed) == 1:
                    cause = loss.cause or "it did not answer"
                    self._record([(job, index)], [Failure(ERROR, f"it lost its worker twice: {cause}")])
                else:
                    self._suspects.append((job, index))
            self._changed.notify_all()

    def _take(self, size: int) -> list[_Entry]:
        with self._changed:
            while True:
                self._changed.wait_for(lambda: self._queue or self._suspects or self._ended)
                if self._ended:
                    raise _Closed
                queue = self._suspects or self._queue
                count = 1 if self._suspects else min(size, math.ceil(len(queue) / len(self._threads)))
                taken = [queue.popleft() for _ in range(count)]
                if chunk := [entry for entry in taken if entry[0] in self._jobs]:
                    return chunk

    def _record(self, chunk: list[_Entry], outcomes: list[Any]) -> None:
        """Entries without an outcome go back to the front of the queue."""
        with self._changed:
            for (job, index), outcome in zip(chunk, outcomes, strict=False):
                job.outcomes[index] = outcome
                job.left -= 1
                if type(outcome) is Failure and job in self._jobs:
                    try:
                        job.on_failure(index, outcome)
                    except RunError as error:
                        self._jobs.remove(job)
                        job.future.set_exception(error)
                if not job.left:
                    self._settle(job)
            self._queue.extendleft(reversed(chunk[len(outcomes) :]))
            self._changed.notify_all()

    def _settle(self, job: _Job) -> None:
        if not job.left and job in self._jobs:
            self._jobs.remove(job)
            job.future.set_result(job.outcomes)

    def _look_around(self) -> None:
        """While a call is in flight: stop if the pool has ended, and double the workers if calls are kept waiting."""
        with self._changed:
            if self._ended:
                raise _Closed
            if self._queue and self._is_up and time.monotonic() - self._waiting_since > _BACKLOG_S:
                self._add_workers(min(len(self._threads), len(self._queue)))
                self._waiting_since = time.monotonic()

    def _end(self, reason: BaseException) -> None:
        with self._changed:
            self._ended = self._ended or reason
            while self._jobs:
                self._jobs.pop().future.set_exception(self._ended)
            self._changed.notify_all()
