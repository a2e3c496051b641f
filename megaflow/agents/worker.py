"""The Ray actor that runs episodes. The driver carries its requests to the replicas, and their responses back."""

import asyncio
import contextlib
import itertools
import os
import queue
import resource
import sys
import traceback
import uuid
from concurrent.futures import Future
from pathlib import Path

from megaflow.agents.log import print_to
from megaflow.agents.loops import AgentSetup
from megaflow.agents.messages import GIVEN_UP, Assignment, Event, ModelRequest, Orders
from megaflow.agents.runner import EpisodeRunner
from megaflow.agents.task import EpisodeLimit
from megaflow.cluster.network import LOOPBACK, address_on
from megaflow.cluster.shell import Shell
from megaflow.config.secrets import scrubbed
from megaflow.engines.sglang.messages import Request, Response
from megaflow.errors import UserError
from megaflow.rewards.worker import Surroundings, worker_folder

_POLL_S = 0.05
_MOST_EVENTS = 1024
_GATHERING_S = 0.003  # a group's first requests should travel together, so that their prompt is computed once


class _Relay:
    """What the episodes have for the driver, and the requests that await its answers."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.awaited: dict[int, Future[Response]] = {}
        self._tickets = itertools.count()

    async def run(self, runner: EpisodeRunner, assignment: Assignment) -> None:
        outcome = await runner.run(assignment)
        if outcome.reason:
            print(f"an episode failed: {outcome.reason}", flush=True)
        self.events.put(outcome)

    async def generate(self, episode: int, request: Request) -> Response:
        ticket = next(self._tickets)
        self.awaited[ticket] = Future()
        response = asyncio.wrap_future(self.awaited[ticket])
        self.events.put(ModelRequest(ticket, episode, request))
        return await response


class AgentWorker:
    """It has no async method, or Ray would run all of them off the main thread."""

    def start(self, setup: AgentSetup, surroundings: Surroundings, log: Path, workers: int) -> str | None:
        """Load the agents, as one of so many `workers`. If that fails, return why."""
        Shell().enter({}, log, log.stem)
        surroundings.enter()
        self._log_writer = print_to(log)
        sys.stdout = sys.stderr  # which is not buffered, so that prints survive the worker's end
        with contextlib.suppress(ValueError, OSError):  # each harness holds a connection
            most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._relay = _Relay()
        self._paused_s = 0.0
        try:
            interface = setup.config.rollout.agent.interface
            host = address_on(interface) if interface else LOOPBACK
            for name in "no_proxy", "NO_PROXY":  # a cluster's proxy must not get a harness's calls
                os.environ[name] = ",".join(filter(None, [os.environ.get(name), host]))
            setup.files.unpack_neighbours(worker_folder(uuid.uuid4().hex))
            self._runner = EpisodeRunner(setup, self._relay.generate, host, workers)
        except UserError as error:
            return scrubbed(str(error))
        except Exception:
            return scrubbed(traceback.format_exc().strip())
        print(f"the endpoint is {self._runner.base_url}", flush=True)
        return None

    def exchange(self, orders: Orders) -> list[Event]:
        """Begin episodes and hand on responses. Return what has happened, after waiting briefly for something to."""
        runner = self._runner
        if orders.paused_s > self._paused_s:
            runner.loop.submit(runner.extend_deadlines(orders.paused_s - self._paused_s))
            self._paused_s = orders.paused_s
        for assignment in orders.assignments:
            runner.loop.submit(self._relay.run(runner, assignment))
        if orders.given_up:
            runner.loop.submit(runner.give_up(orders.given_up))
        for ticket, response in orders.responses.items():
            awaited = self._relay.awaited.pop(ticket)
            if response is None:
                awaited.set_exception(EpisodeLimit(GIVEN_UP))
            else:
                awaited.set_result(response)
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._relay.events.get(timeout=_POLL_S))
            while len(events) < _MOST_EVENTS:
                events.append(self._relay.events.get(timeout=_GATHERING_S))
        return events
