"""The agents' workers: a thread deals episodes to them, and collects those that have ended.

- An episode stays on one worker and on one replica, whose cache holds its earlier turns.
- An episode's future is done as soon as it has ended and has no open request, whatever the others do.
- A worker that is lost is replaced. Its episodes fail, since their tools may have had effects. Only a run that samples
  ahead plays them again.
"""

import itertools
import math
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray

from megaflow.agents.loops import AgentSetup
from megaflow.agents.messages import Assignment, FailedEpisode, Instructions, Outcome, Report
from megaflow.agents.worker import AgentWorker
from megaflow.errors import RunError, ray_reason
from megaflow.futures import settle
from megaflow.rewards.service.worker import DriverEnvironment
from megaflow.roles.rollout import Rollout
from megaflow.sampling.direct import Caller
from megaflow.sampling.messages import MOST_LOSSES
from megaflow.tracking.console import notice

_CPUS_A_WORKER = 4
_MOST_WORKERS = 8
_START_DEADLINE_S = 900
_GRACE_S = 30  # for a worker to report an episode that is over its time
_POLL_S = 0.03


@dataclass
class _OpenEpisode:
    assignment: Assignment
    future: Future[Outcome] = field(default_factory=Future)
    losses: int = 0


class _WorkerLost(Exception):
    pass


class _WorkerHandle:
    """One worker and its successors, with at most one exchange in flight."""

    def __init__(self, index: int, workers: int, setup: AgentSetup, rollout: Rollout) -> None:
        settings = rollout.deployment.worker_settings
        self.log = settings.logs / f"agent-{index}.log"
        self.episodes: dict[int, _OpenEpisode] = {}  # by their numbers
        self._start_arguments = setup, DriverEnvironment.of_driver(settings.environment), self.log, workers
        self._silence_s = setup.config.rollout.agent.timeout_s + _GRACE_S
        self._actor: Any = None
        self.start()

    def start(self) -> None:
        """Start a worker. Its first answer is whether it is up."""
        self.kill()
        self.unsent: list[int] = []
        self.given_up: list[int] = []
        self.name = uuid.uuid4().hex  # by which the replicas know it
        self.reissued_requests = 0
        self._replicas: dict[int, Any] = {}  # that it has been told of
        self._actor = ray.remote(AgentWorker).options(num_cpus=0, scheduling_strategy="SPREAD").remote()
        self._started = self._actor.start.remote(*self._start_arguments, Caller(self.name, self._actor))
        self.in_flight: Any = self._started
        self._sent = time.monotonic()

    def wait_until_up(self) -> None:
        try:
            fault = ray.get(self._started, timeout=max(self._sent + _START_DEADLINE_S - time.monotonic(), 0))
        except ray.exceptions.RayError as error:
            fault = ray_reason(error)
        if fault:
            raise RunError(f"an agent worker could not start: {fault}\nIts log is {self.log}")

    def send(self, paused_s: float, replicas: dict[int, Any]) -> None:
        assignments = [self.episodes[number].assignment for number in self.unsent]
        instructions = Instructions(
            assignments, self.given_up, paused_s, None if replicas == self._replicas else replicas
        )
        self.in_flight = self._actor.exchange.remote(instructions)
        self._replicas = replicas
        self._sent = time.monotonic()
        self.unsent = []
        self.given_up = []

    def receive(self) -> Report | None:
        """Return what the worker has answered, if it has."""
        is_starting = self.in_flight is self._started
        is_late = time.monotonic() - self._sent > (_START_DEADLINE_S if is_starting else self._silence_s)
        if not is_late and not ray.wait([self.in_flight], timeout=0)[0]:
            return None
        answer = self.in_flight
        self.in_flight = None
        if is_starting:
            self.wait_until_up()
            return None
        try:
            return ray.get(answer, timeout=_POLL_S if is_late else None)
        except ray.exceptions.GetTimeoutError:
            raise _WorkerLost(f"did not answer in {self._silence_s:g} s") from None
        except ray.exceptions.RayError as error:
            raise _WorkerLost(f"died: {ray_reason(error)}") from None

    def kill(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


class AgentPool:
    def __init__(self, setup: AgentSetup, rollout: Rollout) -> None:
        self._rollout = rollout
        cpus = int(ray.cluster_resources().get("CPU", 1))
        count = setup.config.rollout.agent.num_workers or min(math.ceil(cpus / _CPUS_A_WORKER), _MOST_WORKERS) or 1
        self._workers = [_WorkerHandle(index, count, setup, rollout) for index in range(count)]
        self.first_log = self._workers[0].log
        self.reissued_episodes = 0
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._on_replica = Counter(dict.fromkeys(range(rollout.settings.replicas), 0))  # open episodes
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="agents", daemon=True)
        self._thread.start()

    @property
    def open_episodes(self) -> int:
        return sum(len(worker.episodes) for worker in self._workers)

    def wait_until_up(self) -> None:
        for worker in self._workers:
            worker.wait_until_up()

    def close(self) -> None:
        self._fail(RunError("the run ended before its episodes did"))
        self._thread.join()
        for worker in self._workers:
            worker.kill()

    def play(self, groups: list[list[Assignment]], among: int) -> list[Future[Outcome]]:
        """Return a future for each episode, in order. Cancelling one gives its episode up.

        A group stays together, unless it is more than a fair share for one place of `among` episodes.
        """
        futures = []
        with self._changed:
            if self._failure:
                raise self._failure
            on_worker = Counter({index: len(worker.episodes) for index, worker in enumerate(self._workers)})
            for group in groups:
                replicas = _dealt(len(group), self._on_replica, among)
                workers = _dealt(len(group), on_worker, among)
                for assignment, replica, index in zip(group, replicas, workers, strict=True):
                    number = next(self._numbers)
                    episode = _OpenEpisode(assignment._replace(number=number, replica=replica))
                    self._workers[index].episodes[number] = episode
                    self._workers[index].unsent.append(number)
                    episode.future.add_done_callback(partial(self._on_done, self._workers[index], number))
                    futures.append(episode.future)
            self._changed.notify()
        return futures

    def give_up(self, futures: list[Future[Outcome]]) -> None:
        """Make these episodes end soon, as failed."""
        unwanted = set(futures)
        with self._changed:
            for worker in self._workers:
                worker.given_up += [number for number, each in worker.episodes.items() if each.future in unwanted]

    def _on_done(self, worker: _WorkerHandle, number: int, future: Future[Outcome]) -> None:
        if future.cancelled():
            with self._changed:
                worker.given_up.append(number)

    def _serve(self) -> None:
        try:
            while busy := self._send():
                ray.wait([worker.in_flight for worker in busy], num_returns=len(busy), timeout=_POLL_S)
                self._rollout.generator.check()
                if self._rollout.pool.is_closed:
                    raise RunError("the run ended before its episodes did")
                for worker in busy:
                    try:
                        if report := worker.receive():
                            self._take(worker, report)
                    except _WorkerLost as loss:
                        self._replace(worker, str(loss))
        except BaseException as error:
            self._fail(error)

    def _send(self) -> list[_WorkerHandle]:
        """Wait for episodes, and return the workers that have some, each with an exchange in flight."""
        generator = self._rollout.generator
        with self._changed:
            generator.watch(self.open_episodes > 0 and not self._failure)
            self._changed.wait_for(lambda: self._failure or any(each.unsent for each in self._workers), _POLL_S)
            self._changed.wait_for(lambda: self._failure or self.open_episodes)
            busy = [worker for worker in self._workers if worker.episodes and not self._failure]
            for worker in busy:
                if worker.in_flight is None:
                    worker.send(generator.paused.seconds, generator.actors())
            return busy

    def _take(self, worker: _WorkerHandle, report: Report) -> None:
        if report.failure:
            raise RunError(report.failure)
        self._rollout.generator.reissued_requests += report.reissued_requests - worker.reissued_requests
        worker.reissued_requests = report.reissued_requests
        for outcome in report.outcomes:
            self._end(worker, outcome)

    def _end(self, worker: _WorkerHandle, outcome: Outcome) -> None:
        with self._changed:
            episode = worker.episodes.pop(outcome.number)
            self._on_replica[episode.assignment.replica] -= 1
        settle(episode.future, outcome)

    def _replace(self, worker: _WorkerHandle, cause: str) -> None:
        with self._changed:
            self._rollout.generator.dismiss(worker.name)
            worker.start()
            failed = []
            for number, episode in worker.episodes.items():
                episode.losses += 1
                may_repeat = self._rollout.settings.samples_ahead and episode.losses <= MOST_LOSSES
                if may_repeat and not episode.future.cancelled():
                    worker.unsent.append(number)
                else:
                    failed.append(number)
            if worker.unsent:
                self.reissued_episodes += len(worker.unsent)
                notice(f"{len(worker.unsent)} episodes start again, since their worker {cause}. See {worker.log}")
        for number in failed:
            self._end(worker, FailedEpisode(number, f"its worker {cause}"))

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            episodes = [episode for worker in self._workers for episode in worker.episodes.values()]
            self._changed.notify()
        self._rollout.generator.watch(False)
        for episode in episodes:
            settle(episode.future, self._failure)


def _dealt(episodes: int, loads: Counter[int], among: int) -> list[int]:
    """Return a place for each of a group's episodes, and add them to the places' loads."""
    fair_share = math.ceil(among / len(loads))
    places = []
    for part in itertools.batched(range(episodes), fair_share):
        place = min(loads, key=loads.__getitem__)
        loads[place] += len(part)
        places += [place] * len(part)
    return places
