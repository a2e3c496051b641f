"""Sample single requests, many at once, on whichever replicas have room.

- A response's future is done as soon as it has finished, whatever the other requests and replicas do.
- A replica is sent little more than it runs at once. The rest waits here, for the first replica that has room.
- Requests that are submitted as one group go to one replica, which then computes their common prompt once.
- A request that names its replica waits for that one, ahead of those that could go anywhere.
- After one failure, every open and later request fails with it.
"""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from megaflow.cluster.group import WorkerGroup
from megaflow.cluster.watch import Deadline
from megaflow.engines.sglang.messages import Request, Response
from megaflow.roles.rollout_worker import RolloutWorker

_BACKLOG = 1.25  # of what a replica runs at once, so that a slot does not idle until the driver hears of it

type _Group = list[tuple[Request, Future[Response]]]


@dataclass
class _Share:
    """One replica's requests, by their numbers."""

    replica: int
    unsent: dict[int, Request] = field(default_factory=dict)
    open: dict[int, Future[Response]] = field(default_factory=dict)  # sent or not
    waiting: deque[_Group] = field(default_factory=deque)  # for this replica alone
    is_served: bool = False  # by a thread, which lasts for as long as any request is open


class Generator:
    def __init__(self, workers: WorkerGroup, requests_at_once: int) -> None:
        self._workers = workers
        self._most_open = _BACKLOG * requests_at_once
        self._shares = [_Share(replica) for replica in range(len(workers.replicas.output_workers))]
        self._lock = threading.Lock()
        self._waiting: deque[_Group] = deque()
        self._numbers = itertools.count()
        self._failure: BaseException | None = None

    def submit(self, groups: Sequence[Sequence[Request]], replica: int | None = None) -> list[Future[Response]]:
        """Return a future for each request, in order."""
        waiting: list[_Group] = [[(request, Future()) for request in group] for group in groups]
        with self._lock:
            self.check()
            (self._waiting if replica is None else self._shares[replica].waiting).extend(waiting)
            self._deal()
        return [future for group in waiting for _, future in group]

    def check(self) -> None:
        """Raise the failure that has ended the generator, if one has."""
        if self._failure:
            raise self._failure

    def _deal(self) -> None:
        """With the lock held, give each waiting group to its replica, or to the least busy one, while there is room."""
        for share in self._shares:
            while share.waiting and len(share.open) < self._most_open:
                self._give(share, share.waiting.popleft())
        while self._waiting:
            share = min(self._shares, key=lambda share: len(share.open))
            if len(share.open) >= self._most_open:
                return
            self._give(share, self._waiting.popleft())

    def _give(self, share: _Share, group: _Group) -> None:
        for request, future in group:
            number = next(self._numbers)
            share.unsent[number] = request
            share.open[number] = future
        if not share.is_served:
            share.is_served = True
            threading.Thread(target=self._serve, args=(share,), name=f"replica-{share.replica}", daemon=True).start()

    def _serve(self, share: _Share) -> None:
        try:
            deadline = self._deadline(share)
            while (unsent := self._take_unsent(share)) is not None:
                if unsent:
                    self._workers.call(RolloutWorker.begin, unsent, replica=share.replica).result()
                (responses,) = self._workers.call(RolloutWorker.finished, replica=share.replica).result()
                if responses:
                    self._hand_on(share, responses)
                    deadline = self._deadline(share)
                deadline.check()
        except BaseException as error:
            self._fail(error)

    def _deadline(self, share: _Share) -> Deadline:
        """Return a replica's deadline.

        A worker answers even if its schedulers hang, so the limit is on the time from one response to the next.
        """
        return Deadline(self._workers.members_of(share.replica), "generate", self._workers.settings.call_timeout_s)

    def _take_unsent(self, share: _Share) -> dict[int, Request] | None:
        """Return None once the replica has nothing left to do."""
        with self._lock:
            if not share.open:
                share.is_served = False
                return None
            unsent = share.unsent
            share.unsent = {}
            return unsent

    def _hand_on(self, share: _Share, responses: dict[int, Response]) -> None:
        with self._lock:
            if self._failure:
                return
            futures = [share.open.pop(number) for number in responses]
            self._deal()
        for future, response in zip(futures, responses.values(), strict=True):
            future.set_result(response)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            futures = [future for group in self._waiting for _, future in group]
            self._waiting.clear()
            for share in self._shares:
                futures += [future for group in share.waiting for _, future in group]
                share.waiting.clear()
                futures += share.open.values()
                share.open.clear()
        for future in futures:
            future.set_exception(self._failure)
