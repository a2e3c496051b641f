"""The Ray actor that runs episodes. It sends their requests to the replicas itself."""

import contextlib
import os
import queue
import resource
import sys
import traceback
import uuid
from collections.abc import Awaitable
from concurrent.futures import Future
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
        self._client = DirectClient(itself)
        self._outcomes: queue.SimpleQueue[Outcome] = queue.SimpleQueue()
        try:
            interface = setup.config.rollout.agent.interface
            host = address_on(interface) if interface else LOOPBACK
            for name in "no_proxy", "NO_PROXY":  # a cluster's proxy must not get a harness's calls
                os.environ[name] = ",".join(filter(None, [os.environ.get(name), host]))
            setup.files.unpack_neighbours(worker_folder(uuid.uuid4().hex))
            self._runner = EpisodeRunner(setup, self._generate, host, workers)
        except UserError as error:
            return scrubbed(str(error))
        except Exception:
            return scrubbed(traceback.format_exc().strip())
        print(f"the endpoint is {self._runner.base_url}", flush=True)
        return None

    def exchange(self, instructions: Instructions) -> Report:
        """Follow the driver's instructions, and report on the episodes. It never waits, or responses would too."""
        runner = self._runner
        client = self._client
        if instructions.paused_s > self._paused_s:
            runner.loop.submit(runner.extend_deadlines(instructions.paused_s - self._paused_s))
            self._paused_s = instructions.paused_s
        if instructions.replicas is not None:
            runner.loop.submit(client.use_replicas(instructions.replicas))
        for assignment in instructions.assignments:
            runner.loop.submit(runner.run(assignment)).add_done_callback(self._keep_outcome)
        if instructions.given_up:
            runner.loop.submit(runner.give_up(instructions.given_up))
            runner.loop.submit(client.abort(set(instructions.given_up), EpisodeLimit(GIVEN_UP)))
        outcomes = [self._outcomes.get() for _ in range(self._outcomes.qsize())]
        return Report(outcomes, client.reissued_requests, client.failure)

    def deliver(self, responses: dict[int, Response]) -> None:
        """Take a replica's responses."""
        self._runner.loop.submit(self._client.receive(responses))

    def _generate(self, assignment: Assignment, request: Request) -> Awaitable[Response]:
        return self._client.generate(request._replace(episode=assignment.number), assignment.replica)

    def _keep_outcome(self, played: Future[Outcome]) -> None:
        outcome = played.result()
        if outcome.reason:
            print(f"an episode failed: {outcome.reason}", flush=True)
        self._outcomes.put(outcome)
