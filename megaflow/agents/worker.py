"""The Ray actor that runs episodes. It sends their requests to the replicas itself."""

import contextlib
import os
import queue
import resource
import sys
import traceback
import uuid
from pathlib import Path

from megaflow.agents.log import print_to
from megaflow.agents.loops import AgentSetup
from megaflow.agents.messages import GIVEN_UP, Assignment, Instructions, Outcome, Report
from megaflow.agents.runner import EpisodeRunner
from megaflow.agents.task import EpisodeLimit
from megaflow.cluster.network import LOOPBACK, address_on
from megaflow.cluster.shell import Shell
from megaflow.config.secrets import scrubbed
from megaflow.errors import UserError
from megaflow.rewards.service.worker import DriverEnvironment, worker_folder
from megaflow.sampling.direct import Caller, DirectClient
from megaflow.sampling.messages import Request, Response


class AgentWorker:
    """It has no async method, or Ray would run all of them off the main thread."""

    def start(
        self, setup: AgentSetup, driver_environment: DriverEnvironment, log: Path, workers: int, itself: Caller
    ) -> str | None:
        """Load the agents, as one of so many `workers`. If that fails, return why."""
        Shell().enter({}, log, log.stem)
        driver_environment.enter()
        self._log_writer = print_to(log)
        sys.stdout = sys.stderr  # which is not buffered, so that prints survive the worker's end
        with contextlib.suppress(ValueError, OSError):  # each harness holds a connection
            most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        self._paused_s = 0.0
        try:
            interface = setup.config.rollout.agent.interface
            host = address_on(interface) if interface else LOOPBACK
            for name in "no_proxy", "NO_PROXY":  # a cluster's proxy must not get a harness's calls
                os.environ[name] = ",".join(filter(None, [os.environ.get(name), host]))
            setup.files.unpack_neighbours(worker_folder(uuid.uuid4().hex))
            self._episodes = _Episodes(setup, itself, host, workers)
        except UserError as error:
            return scrubbed(str(error))
        except Exception:
            return scrubbed(traceback.format_exc().strip())
        print(f"the endpoint is {self._episodes.runner.base_url}", flush=True)
        return None

    def exchange(self, instructions: Instructions) -> Report:
        """Follow the driver's instructions, and report on the episodes. It never waits, or responses would too."""
        episodes = self._episodes
        runner = episodes.runner
        client = episodes.client
        if instructions.paused_s > self._paused_s:
            runner.loop.submit(runner.extend_deadlines(instructions.paused_s - self._paused_s))
            self._paused_s = instructions.paused_s
        if instructions.replicas is not None:
            runner.loop.submit(client.use_replicas(instructions.replicas))
        for assignment in instructions.assignments:
            runner.loop.submit(episodes.play(assignment))
        if instructions.given_up:
            runner.loop.submit(episodes.give_up(instructions.given_up))
        outcomes = [episodes.outcomes.get() for _ in range(episodes.outcomes.qsize())]
        return Report(outcomes, client.reissued_requests, client.failure)

    def deliver(self, responses: dict[int, Response]) -> None:
        """Take a replica's responses."""
        self._episodes.runner.loop.submit(self._episodes.client.receive(responses))


class _Episodes:
    """Plays a worker's episodes on its runner's loop, with their requests sent by the `client`."""

    def __init__(self, setup: AgentSetup, itself: Caller, host: str, workers: int) -> None:
        self.client = DirectClient(itself)
        self.runner = EpisodeRunner(setup, self._generate, host, workers)
        self.outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        self._replica_of: dict[int, int] = {}  # each episode that is open and has not been given up

    async def play(self, assignment: Assignment) -> None:
        self._replica_of[assignment.number] = assignment.replica
        outcome = await self.runner.run(assignment)
        self._replica_of.pop(assignment.number, None)
        if outcome.reason:
            print(f"an episode failed: {outcome.reason}", flush=True)
        self.outcomes.put(outcome)

    async def give_up(self, numbers: list[int]) -> None:
        for number in numbers:
            self._replica_of.pop(number, None)
        await self.runner.give_up(numbers)
        await self.client.abort(set(numbers), EpisodeLimit(GIVEN_UP))

    async def _generate(self, episode: int, request: Request) -> Response:
        if episode not in self._replica_of:
            raise EpisodeLimit(GIVEN_UP)
        return await self.client.generate(request._replace(episode=episode), self._replica_of[episode])
