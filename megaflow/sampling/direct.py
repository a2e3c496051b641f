"""A worker's own line to the replicas, so that the tokens of its requests do not pass through the driver.

Both directions are one-way Ray calls. The driver only says which replicas serve, and watches over them.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from megaflow.sampling.messages import MOST_LOSSES, Request, Response

_GATHERING_S = 0.003  # a group's first requests should travel together, so that their prompt is computed once
_LONGEST_GATHERING_S = 0.05


class Caller(NamedTuple):
    """A Ray actor that sends requests itself. Its method `deliver` gets the responses, by their requests' numbers."""

    name: str
    actor: Any

    def deliver(self, responses: dict[int, Response]) -> None:
        self.actor.deliver.remote(responses)


class DirectLoad(NamedTuple):
    """What a replica has of such callers' requests."""

    open: int
    answered: int  # since it started


@dataclass
class _Awaited:
    request: Request
    replica: int  # whose cache may hold its prompt
    response: asyncio.Future[Response]
    sent_to: Any = None
    losses: int = 0


class DirectClient:
    """The caller's end. It runs on one event loop."""

    def __init__(self, caller: Caller) -> None:
        self.reissued_requests = 0
        self.failure: str | None = None  # that should end the run
        self._caller = caller
        self._replicas: dict[int, Any] = {}
        self._awaited: dict[int, _Awaited] = {}
        self._unsent: list[int] = []
        self._numbers = itertools.count()
        self._sending: asyncio.Task[None] | None = None

    async def generate(self, request: Request, replica: int) -> Response:
        number = next(self._numbers)
        awaited = self._awaited[number] = _Awaited(request, replica, asyncio.Future())
        self._unsent.append(number)
        self._sending = self._sending or asyncio.create_task(self._gather_and_send())
        return await awaited.response

    async def receive(self, responses: dict[int, Response]) -> None:
        for number, response in responses.items():
            if awaited := self._awaited.pop(number, None):
                awaited.response.set_result(response)

    async def use_replicas(self, replicas: dict[int, Any]) -> None:
        """Take the actors of the replicas that now serve. Requests that were sent to any other start again."""
        self._replicas = replicas
        for number, awaited in self._awaited.items():
            if awaited.sent_to is None or awaited.sent_to in replicas.values():
                continue
            awaited.sent_to = None
            awaited.losses += 1
            if awaited.losses > MOST_LOSSES:
                self.failure = f"{awaited.losses} rollout replicas were lost under one request, which may be the cause"
            else:
                self.reissued_requests += 1
                self._unsent.append(number)
        self._send()

    async def abort(self, episodes: Collection[int], error: Exception) -> None:
        """End these episodes' requests with the error."""
        numbers_at: dict[Any, set[int]] = defaultdict(set)
        for number, awaited in list(self._awaited.items()):
            if awaited.request.episode in episodes:
                del self._awaited[number]
                awaited.response.set_exception(error)
                numbers_at[awaited.sent_to].add(number)
        for actor, numbers in numbers_at.items():
            if actor is not None:
                actor.call.remote("abort", (numbers, self._caller.name))

    async def _gather_and_send(self) -> None:
        for _ in range(int(_LONGEST_GATHERING_S / _GATHERING_S)):
            gathered = len(self._unsent)
            await asyncio.sleep(_GATHERING_S)
            if len(self._unsent) == gathered:
                break
        self._sending = None
        self._send()

    def _send(self) -> None:
        serving = list(self._replicas.values())
        if not serving:
            return
        requests_for: dict[Any, dict[int, Request]] = defaultdict(dict)
        for number in self._unsent:
            if awaited := self._awaited.get(number):
                stand_in = serving[(awaited.request.episode or 0) % len(serving)]
                awaited.sent_to = self._replicas.get(awaited.replica, stand_in)
                requests_for[awaited.sent_to][number] = awaited.request
        self._unsent = []
        for actor, requests in requests_for.items():
            actor.call.remote("begin", (requests, self._caller))
