"""Run many episodes side by side in one process.

Users' code has an event loop of its own. The records, the deadlines and the endpoint are on another, so an agent that
blocks while it waits for its harness cannot keep that harness from being answered.
"""

import asyncio
import copy
import math
import secrets
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from megaflow.agents.chat import Chat
from megaflow.agents.endpoint.server import Admission, Endpoint
from megaflow.agents.episode import Episode, EpisodeLimits
from megaflow.agents.loops import Agent, AgentLoops, AgentSetup
from megaflow.agents.messages import GIVEN_UP, Assignment, FailedEpisode, FinishedEpisode
from megaflow.agents.model import AgentModel
from megaflow.agents.record import record_of
from megaflow.agents.task import AgentTask, EpisodeLimit
from megaflow.agents.tools.loop import tools_for
from megaflow.data.columns import Columns
from megaflow.engines.sglang.event_loop import RunningLoop
from megaflow.engines.sglang.messages import Request, Response
from megaflow.rewards.verdicts import Failure, Verdict, to_verdict

type Generate = Callable[[int, Request], Awaitable[Response]]  # for the episode of that number


class _EpisodeFailure(Exception):
    pass


class EpisodeRunner:
    """Its coroutines run on `loop`."""

    def __init__(self, setup: AgentSetup, generate: Generate, host: str, workers: int) -> None:
        """Load the agents, and start the endpoint on the address `host`. This is one of so many `workers`."""
        keys = setup.config.rollout
        self.loop = RunningLoop("episodes")
        self._users_loop = RunningLoop("agents")
        self._setup = setup
        self._keys = keys.agent
        self._generate = generate
        self._limits = EpisodeLimits(setup.context, keys.agent.max_turn_tokens, keys.multi_turn.max_assistant_turns)
        self._room = asyncio.Semaphore(math.ceil(keys.agent.max_concurrent / workers))
        self._wanted: set[int] = set()  # the open episodes that have not been given up
        self._deadlines: dict[int, asyncio.Timeout] = {}
        self._loops: AgentLoops = self._users_loop.run_until_complete(AgentLoops(setup).load())
        self.loop.run_until_complete(self._loops.reader.prepare_for([t.schema for t in self._loops.tools.values()]))
        self._endpoint = Endpoint()
        self.base_url: str = self.loop.run_until_complete(self._endpoint.start(host))

    async def give_up(self, numbers: list[int]) -> None:
        """End these episodes as failed, whether they are running or waiting."""
        self._wanted.difference_update(numbers)
        for number in numbers:
            deadline = self._deadlines.get(number)
            if deadline and not deadline.expired():
                deadline.reschedule(0)

    async def extend_deadlines(self, seconds: float) -> None:
        for deadline in self._deadlines.values():
            when = deadline.when()
            if when and not deadline.expired():
                deadline.reschedule(when + seconds)

    async def run(self, assignment: Assignment) -> FinishedEpisode | FailedEpisode:
        self._wanted.add(assignment.number)
        async with self._room:
            try:
                return await self._play(assignment)
            except _EpisodeFailure as failure:
                return FailedEpisode(assignment.number, str(failure))
            except Exception:
                return FailedEpisode(assignment.number, traceback.format_exc().strip())
            finally:
                self._wanted.discard(assignment.number)

    async def _play(self, assignment: Assignment) -> FinishedEpisode:
        if assignment.number not in self._wanted:
            raise _EpisodeFailure(GIVEN_UP)
        loops = self._loops
        task = copy.deepcopy(assignment.task)  # a group's episodes may have come with the same objects
        row = Columns(task.row, self._setup.config.data).conversation([])
        task.tools = list(map(dict, row.tools)) or [
            tool.schema for tool in tools_for(task.extra_info, loops.tools).values()
        ]
        generate = partial(self._generate, assignment.number)
        episode = Episode(generate, assignment.sampling, assignment.seed, self._limits)
        chat = Chat(episode, loops.renderer, loops.reader, row.options, self._keys.keep_reasoning)
        agent = loops.agent_for(task.row)
        verdict = None
        try:
            if agent is None:
                await episode.sample(assignment.prompt)
            else:
                verdict = _verdict(await self._result(assignment.number, agent, task, episode, chat))
        finally:
            await episode.close()
        if not episode.calls:
            raise _EpisodeFailure(f"the agent got no reply from the model: {episode.limit or 'it never called it'}")
        record = record_of(episode, chat.messages, verdict, loops.reader, self._setup.tokenizer)
        return FinishedEpisode(assignment.number, episode.rows(), episode.is_truncated, record, episode.remarks.notes)

    async def _result(self, number: int, agent: Agent, task: AgentTask, episode: Episode, chat: Chat) -> Any:
        """Return what the agent returns, or None if one of the episode's limits has ended it."""
        api_key = f"sk-{secrets.token_hex(24)}"
        admission = Admission(chat)
        model = AgentModel(episode, chat, self.base_url, api_key)
        deadline = asyncio.timeout(self._keys.timeout_s)
        self._endpoint.admitted[api_key] = admission
        try:
            async with deadline:
                self._deadlines[number] = deadline
                return await asyncio.wrap_future(self._users_loop.submit(_guarded(agent, task, model)))
        except Exception as error:
            if number not in self._wanted:
                raise _EpisodeFailure(GIVEN_UP) from None
            if deadline.expired():
                raise _EpisodeFailure(f"it ran past rollout.agent.timeout_s={self._keys.timeout_s:g}") from None
            if _is_limit(error):
                episode.limit = episode.limit or str(error)  # a call beside the refused one may have gone on since
                return None
            if episode.limit and admission.was_refused:  # a harness then fails in a way of its own
                return None
            raise _EpisodeFailure(_users_traceback(error)) from None
        finally:
            self._deadlines.pop(number, None)
            del self._endpoint.admitted[api_key]


async def _guarded(agent: Agent, task: AgentTask, model: AgentModel) -> Any:
    """Run an agent, and make ordinary errors of those that asyncio would not hand on."""
    try:
        return await agent(task, model)
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        raise RuntimeError(f"the agent ended with {error!r}") from error


def _is_limit(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_limit, error.exceptions))
    return isinstance(error, EpisodeLimit)


def _users_traceback(error: Exception) -> str:
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = [frame for frame in described.stack if "/megaflow/agents/" not in frame.filename]
    return "".join(described.format()).strip()


def _verdict(result: Any) -> Verdict | None:
    verdict = None if result is None else to_verdict(result)
    if isinstance(verdict, Failure):
        raise _EpisodeFailure(
            f"the agent returned {verdict.detail}; it should return a finite number, a dict with one under 'score', "
            "or None"
        )
    return verdict
