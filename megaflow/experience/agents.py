"""The driver's side of agents: it deals episodes to the workers, and carries their requests to the replicas.

- An episode stays on one worker and on one replica, whose cache holds its earlier turns.
- An episode that fails has no rows, and is never played again, since its tools may have had effects.
- When a batch is done, no request of it is open, so the weights may change.
"""

import math
import queue
import time
from collections import Counter
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import ray

from megaflow.agents.loops import AgentSetup
from megaflow.agents.messages import Assignment, Event, FailedEpisode, FinishedEpisode, ModelRequest
from megaflow.agents.worker import AgentWorker
from megaflow.batch import Batch
from megaflow.config.secrets import scrubbed
from megaflow.engines.sglang.messages import Response
from megaflow.engines.sglang.settings import Sampling
from megaflow.errors import RunError, ray_reason
from megaflow.experience.episode_rows import assignments_of, rows_of, with_task_seeds
from megaflow.rewards.worker import Surroundings
from megaflow.roles.rollout import Rollout
from megaflow.tracking.console import notice

_CPUS_A_WORKER = 4
_MOST_WORKERS = 8
_START_DEADLINE_S = 900
_GRACE_S = 30  # for a worker to report an episode that is over its time
_POLL_S = 0.1


class _WorkerHandle:
    """One worker and its successors, with at most one exchange in flight."""

    def __init__(self, index: int, workers: int, setup: AgentSetup, rollout: Rollout) -> None:
        settings = rollout.deployment.worker_settings
        self.log = settings.logs / f"agent-{index}.log"
        self.episodes: set[int] = set()  # that it has been given, and has not ended
        self.unsent: list[Assignment] = []
        self._start_arguments = setup, Surroundings.of_driver(settings.environment), self.log, workers
        self._silence_s = setup.config.rollout.agent.timeout_s + _GRACE_S
        self._actor: Any = None
        self.start()

    def start(self) -> None:
        self.kill()
        self.answered: queue.SimpleQueue[tuple[int, Response]] = queue.SimpleQueue()
        self._actor = ray.remote(AgentWorker).options(num_cpus=0, scheduling_strategy="SPREAD").remote()
        self._started = self._actor.start.remote(*self._start_arguments)
        self.in_flight: Any = None

    def wait_until_up(self) -> None:
        try:
            fault = ray.get(self._started, timeout=_START_DEADLINE_S)
        except ray.exceptions.RayError as error:
            fault = ray_reason(error)
        if fault:
            raise RunError(f"an agent worker could not start: {fault}\nIts log is {self.log}")

    def send(self, gives_up: bool) -> None:
        responses = dict(self.answered.get() for _ in range(self.answered.qsize()))
        self.in_flight = self._actor.exchange.remote(self.unsent, responses, gives_up)
        self._sent = time.monotonic()
        self.unsent = []

    def receive(self) -> list[Event]:
        """Return what the worker has answered, if it has. If it is lost, its episodes fail and another starts."""
        try:
            events: list[Event] = ray.get(self.in_flight, timeout=0)
            self.in_flight = None
            return events
        except ray.exceptions.GetTimeoutError:
            if time.monotonic() - self._sent < self._silence_s:
                return []
            cause = f"did not answer in {self._silence_s:g} s"
        except ray.exceptions.RayError as error:
            cause = f"died: {ray_reason(error)}"
        self.start()
        self.wait_until_up()
        return [FailedEpisode(number, f"its worker {cause}") for number in sorted(self.episodes)]

    def kill(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


class Agents:
    """Plays an episode for each row. It takes the place of the rollout wherever a run samples."""

    def __init__(self, setup: AgentSetup, rollout: Rollout) -> None:
        self._setup = setup
        self._rollout = rollout
        self._keys = setup.config.rollout.agent
        self._noticed: set[str] = set()
        self._is_closed = False
        cpus = int(ray.cluster_resources().get("CPU", 1))
        count = self._keys.num_workers or min(math.ceil(cpus / _CPUS_A_WORKER), _MOST_WORKERS) or 1
        self._workers = [_WorkerHandle(index, count, setup, rollout) for index in range(count)]
        self._has_tokenizer = rollout.use_tokenizer(setup.tokenizer)

    def wait_until_up(self) -> None:
        self._has_tokenizer.result()
        for worker in self._workers:
            worker.wait_until_up()

    def close(self) -> None:
        """End the workers, and with them the endpoint. Every run calls this, also one that failed."""
        self._is_closed = True
        for worker in self._workers:
            worker.kill()

    def generate(self, batch: Batch, sampling: Sampling, occasion: object, phase: str = "gen") -> Future[Batch]:
        """Return the rows of each episode that did not fail. `sampling.max_tokens` is an episode's budget."""
        batch = self._rollout.with_seeds(batch, occasion)
        batch = with_task_seeds(batch, self._rollout.settings.seed, occasion)
        assignments = assignments_of(batch, sampling)
        version_columns = self._rollout.version_check()

        def play() -> Batch:
            finished = self._play(batch, assignments)
            versions = [row.weights_version for episode in finished for row in episode.rows]
            return rows_of(batch, finished).join(version_columns(versions))

        return self._rollout.serve(phase, play)

    def _play(self, batch: Batch, assignments: list[Assignment]) -> list[FinishedEpisode]:
        replica_of = _dealt(batch, self._rollout.layout.replicas)
        for assignment, index in zip(assignments, _dealt(batch, len(self._workers)), strict=True):
            self._workers[index].unsent.append(assignment)
            self._workers[index].episodes.add(assignment.number)
        finished: list[FinishedEpisode] = []
        failed: list[FailedEpisode] = []
        requests: set[Future[Response]] = set()
        stop: RunError | None = None
        while busy := [worker for worker in self._workers if worker.episodes]:
            for worker, events in self._exchange(busy, gives_up=stop is not None):
                requests.update(self._submit(worker, [e for e in events if isinstance(e, ModelRequest)], replica_of))
                finished += [event for event in events if isinstance(event, FinishedEpisode)]
                failed += [event for event in events if isinstance(event, FailedEpisode)]
                worker.episodes -= {event.number for event in events if not isinstance(event, ModelRequest)}
            self._rollout.generator.check()
            requests = {future for future in requests if not future.done()}
            if not stop and (len(failed) > self._keys.max_failure_share * len(batch) or len(failed) == len(batch)):
                limit = f", over rollout.agent.max_failure_share={self._keys.max_failure_share:g}"
                stop = RunError(self._describe(batch, failed, limit if len(failed) < len(batch) else ""))
        wait(requests)  # those of a worker that was lost
        if stop:
            raise stop
        if failed:
            notice(self._describe(batch, failed, ", and are left out"))
        for note in sorted({note for episode in finished for note in episode.notes} - self._noticed):
            self._noticed.add(note)
            notice(note)
        return sorted(finished, key=lambda episode: episode.number)

    def _exchange(self, workers: list[_WorkerHandle], gives_up: bool) -> list[tuple[_WorkerHandle, list[Event]]]:
        self._require_open()
        for worker in workers:
            if worker.in_flight is None:
                worker.send(gives_up)
        ray.wait([worker.in_flight for worker in workers], timeout=_POLL_S)
        self._require_open()
        return [(worker, worker.receive()) for worker in workers]

    def _submit(
        self, worker: _WorkerHandle, asked: list[ModelRequest], replica_of: list[int]
    ) -> list[Future[Response]]:
        """Send each replica its requests at once, so that it computes a prompt that several of them have only once."""
        submitted = []
        for replica in {replica_of[each.episode] for each in asked}:
            own = [each for each in asked if replica_of[each.episode] == replica]
            futures = self._rollout.generator.submit([[each.request] for each in own], replica)
            for each, future in zip(own, futures, strict=True):
                future.add_done_callback(partial(_answer, worker.answered, each.ticket))
            submitted += futures
        return submitted

    def _require_open(self) -> None:
        if self._is_closed or self._rollout.pool.is_closed:
            raise RunError("the run ended before its episodes did")

    def _describe(self, batch: Batch, failed: list[FailedEpisode], remark: str) -> str:
        first = failed[0]
        return (
            f"{len(failed)} of {len(batch)} episodes failed{remark}. All are in logs such as {self._workers[0].log}. "
            f"The first was of {batch['origin'][first.number]}:\n"
            f"{scrubbed(first.reason, self._setup.config)}"
        )


def _dealt(batch: Batch, places: int) -> list[int]:
    """Return a place for each row. A prompt's episodes stay together, unless that would leave a place with nothing."""
    fair_share = math.ceil(len(batch) / places)
    loads = Counter(dict.fromkeys(range(places), 0))
    place_of_row = [0] * len(batch)
    for rows in batch.rows_by("row"):
        for first in range(0, len(rows), fair_share):
            place = min(loads, key=loads.__getitem__)
            for row in rows[first : first + fair_share]:
                place_of_row[row] = place
                loads[place] += 1
    return place_of_row


def _answer(answered: queue.SimpleQueue[tuple[int, Response]], ticket: int, future: Future[Response]) -> None:
    if future.exception() is None:  # the generator's failure ends the whole batch
        answered.put((ticket, future.result()))
