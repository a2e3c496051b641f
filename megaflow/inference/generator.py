"""Sample single requests, many at once, on whichever replicas have room.

- A response's future is done as soon as it has finished, whatever the other requests and replicas do.
- A replica is sent little more than it runs at once. The rest waits here, for the first replica that has room.
- Requests that are submitted as one group go to one replica, which then computes their common prompt once.
- Workers may send requests of their own (see `sampling.direct`). While they do, each replica is only watched.
- Cancelling a future ends its request.
- After one failure, every open and later request fails with it. Where lost replicas are replaced, a failed replica's
  requests start again on the others instead.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from megaflow.cluster.group import WorkerGroup
from megaflow.cluster.stopwatch import Stopwatch
from megaflow.cluster.watch import Deadline
from megaflow.errors import RunError
from megaflow.futures import settle
from megaflow.inference.worker import RolloutWorker
from megaflow.sampling.direct import DirectLoad
from megaflow.sampling.messages import MOST_LOSSES, Request, Response

LOOK_EVERY_S = 0.5  # how often one who waits for responses looks whether any replica is left

_BACKLOG = 1.25  # of what a replica runs at once, so that a slot does not idle until the driver hears of it
_WATCH_EVERY_S = 0.1


class NoReplicaLeft(RunError):
    """Every replica is lost. Their replacements serve only after a weight sync."""


@dataclass
class _Ticket:
    request: Request
    future: Future[Response] = field(default_factory=Future)
    losses: int = 0


type _Group = list[_Ticket]


@dataclass
class _Share:
    """One replica's requests, by their numbers."""

    replica: int
    unsent: dict[int, Request] = field(default_factory=dict)
    open: dict[int, _Ticket] = field(default_factory=dict)  # sent or not
    cancelled: set[int] = field(default_factory=set)  # since they were sent
    is_served: bool = False  # by a thread
    busy: Stopwatch = field(default_factory=Stopwatch)  # with any caller's requests
    is_lost: bool = False


class Generator:
    def __init__(
        self, workers: WorkerGroup, requests_at_once: int, on_loss: Callable[[int, RunError], None] | None = None
    ) -> None:
        """`on_loss` is told of a replica that has failed, and should replace it."""
        self.paused = Stopwatch()
        self._workers = workers
        self._most_open = _BACKLOG * requests_at_once
        self._on_loss = on_loss
        self._shares = [_Share(replica) for replica in range(len(workers.replicas.output_workers))]
        self.lock = threading.Condition()  # `on_loss` is called with it held
        self._waiting: deque[_Group] = deque()
        self._numbers = itertools.count()
        self._failure: BaseException | None = None
        self._is_watching = False
        self.reissued_requests = 0

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def serving(self) -> list[int]:
        return [share.replica for share in self._shares if not share.is_lost]

    @property
    def busy_seconds(self) -> float:
        """Return the time for which a replica has been sampling, on average."""
        return sum(share.busy.seconds for share in self._shares) / len(self._shares)

    def submit(self, groups: Sequence[Sequence[Request]]) -> list[Future[Response]]:
        """Return a future for each request, in order."""
        waiting = [[_Ticket(request) for request in group] for group in groups]
        with self.lock:
            self.check()
            self._waiting.extend(waiting)
            self._deal()
            self.lock.notify_all()
        return [ticket.future for group in waiting for ticket in group]

    def actors(self) -> dict[int, Any]:
        """Return the Ray actor of each replica that serves, for workers that send their own requests."""
        with self.lock:
            return {replica: self._workers.actor_of(replica) for replica in self.serving}

    def watch(self, is_watching: bool) -> None:
        """Say whether workers are sending their own requests, so that a replica that fails under those is found."""
        with self.lock:
            self._is_watching = is_watching
            self._deal()

    def dismiss(self, caller_name: str) -> None:
        """End the requests of a worker that is lost. A replica runs its calls in order, so none has to wait for it."""
        with self.lock:
            for replica in self.serving:
                self._workers.call(RolloutWorker.dismiss, caller_name, replica=replica)

    def check(self) -> None:
        """Raise the failure that has ended the generator, if one has."""
        if self._failure:
            raise self._failure

    def require_a_replica(self) -> None:
        """Raise unless open requests can finish without a weight sync."""
        self.check()
        if not self.serving:
            raise NoReplicaLeft("every rollout replica was lost while the flow was waiting for responses")

    def pause(self) -> None:
        """Return once no replica is being called. Requests stay open, and further ones wait."""
        with self.lock:
            self.paused.start()
            self.lock.notify_all()
        self.wait_until_idle()

    def wait_until_idle(self) -> None:
        with self.lock:
            self.lock.wait_for(lambda: not any(share.is_served for share in self._shares))

    def resume(self) -> None:
        with self.lock:
            self.paused.stop()
            self._deal()

    def lose(self, replica: int, error: RunError) -> None:
        """Give a failed replica's requests to the others. Raise the error if that is not to be."""
        share = self._shares[replica]
        with self.lock:
            self.check()
            tickets = list(share.open.values())
            if self._on_loss is None or any(ticket.losses == MOST_LOSSES for ticket in tickets):
                raise error
            for ticket in tickets:
                ticket.losses += 1
            self.reissued_requests += len(tickets)
            self._waiting.extendleft([ticket] for ticket in reversed(tickets))
            share.is_lost = True
            for held in share.open, share.unsent, share.cancelled:
                held.clear()
            self._on_loss(replica, error)
            self._deal()

    def restore(self, replica: int) -> None:
        """Let a lost replica's replacement serve, now that it has weights."""
        with self.lock:
            self._shares[replica].is_lost = False

    def fail(self, error: BaseException) -> None:
        """End every open and later request."""
        with self.lock:
            self._failure = self._failure or error
            tickets = [ticket for group in self._waiting for ticket in group]
            self._waiting.clear()
            for share in self._shares:
                tickets += share.open.values()
                share.open.clear()
        for ticket in tickets:
            settle(ticket.future, self._failure)

    def _deal(self) -> None:
        """With the lock held, give each waiting group to the least busy replica, while there is room."""
        shares = [share for share in self._shares if not share.is_lost]
        if self.paused.is_running or not shares:
            return
        while self._waiting:
            share = min(shares, key=lambda share: len(share.open))
            if len(share.open) >= self._most_open:
                break
            self._give(share, self._waiting.popleft())
        for share in shares:
            if self._needs_serving(share) and not share.is_served:
                share.is_served = True
                threading.Thread(target=self._serve, args=[share], name=f"replica-{share.replica}", daemon=True).start()

    def _needs_serving(self, share: _Share) -> bool:
        if self._failure or self.paused.is_running:
            return False
        return bool(share.open or share.cancelled or self._is_watching)

    def _give(self, share: _Share, group: _Group) -> None:
        for ticket in group:
            number = next(self._numbers)
            share.unsent[number] = ticket.request
            share.open[number] = ticket
            ticket.future.add_done_callback(partial(self._withdraw, share, number))

    def _withdraw(self, share: _Share, number: int, future: Future[Response]) -> None:
        if future.cancelled():
            with self.lock:
                was_open = share.open.pop(number, None) is not None
                if was_open and share.unsent.pop(number, None) is None:
                    share.cancelled.add(number)

    def _serve(self, share: _Share) -> None:
        try:
            try:
                self._exchange(share)
            except RunError as error:
                self.lose(share.replica, error)
        except BaseException as error:
            self.fail(error)
        with self.lock:
            share.is_served = False
            share.busy.stop()
            self.lock.notify_all()
            if not self._failure:
                self._deal()  # requests may have come since the last look

    def _exchange(self, share: _Share) -> None:
        """Send requests and fetch responses, until the replica has nothing left to do or is paused."""
        call = partial(self._workers.call, replica=share.replica)
        deadline = self._deadline(share)
        load = DirectLoad(0, 0)
        while True:
            with self.lock:
                if not (share.open or share.cancelled) and self._needs_serving(share):
                    self.lock.wait(_WATCH_EVERY_S)
                if not self._needs_serving(share):
                    return
                self._deal()
                unsent = share.unsent
                cancelled = share.cancelled
                share.unsent = {}
                share.cancelled = set()
            answered = load.answered
            if self._is_watching:
                (load,) = call(RolloutWorker.direct_load).result()
            if share.open or load.open:
                share.busy.start()
            else:
                share.busy.stop()
            if cancelled:
                call(RolloutWorker.abort, cancelled).result()
            if unsent:
                call(RolloutWorker.begin, unsent).result()
            responses = call(RolloutWorker.finished).result()[0] if share.open else {}
            if responses:
                self._hand_on(share, responses)
            if responses or load.answered > answered or not share.busy.is_running:
                deadline = self._deadline(share)
            deadline.check()

    def _deadline(self, share: _Share) -> Deadline:
        """Return a replica's deadline.

        A worker answers even if its schedulers hang, so the limit is on the time from one response to the next.
        """
        return Deadline(self._workers.members_of(share.replica), "generate", self._workers.settings.call_timeout_s)

    def _hand_on(self, share: _Share, responses: dict[int, Response]) -> None:
        with self.lock:
            answered = [(share.open.pop(number), responses[number]) for number in responses if number in share.open]
            self._deal()
        for ticket, response in answered:
            settle(ticket.future, response)
