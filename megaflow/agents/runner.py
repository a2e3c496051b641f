"""Run many episodes side by side in one process.

Users' code has an event loop of its own. The records, the deadlines and the endpoint are on another, so an agent that
blocks while it waits for its harness cannot keep that harness from being answered.
"""

import asyncio
import copy
import errno
import math
import secrets
import traceback
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.error import URLError

import numpy as np

from megaflow.agents.chat import AgentModel, Chat
from megaflow.agents.endpoint.server import Admission, Endpoint
from megaflow.agents.loops import Agent, AgentLoops, AgentSetup
from megaflow.agents.messages import GIVEN_UP, Assignment, FailedEpisode, FinishedEpisode, Outcome
from megaflow.agents.recorder import EpisodeLimits, Recorder
from megaflow.agents.replies import ReplyReader
from megaflow.agents.task import AgentTask, EpisodeLimit
from megaflow.agents.threads import BlockWatch, users_traceback
from megaflow.agents.tools.loop import tools_for
from megaflow.algorithms.failures import AGENT, POLICY, UNFINISHED
from megaflow.config.secrets import scrubbed, without_secrets
from megaflow.data.read.columns import Columns
from megaflow.episode import AgentRecord, Trajectory
from megaflow.errors import InfrastructureError, PolicyError, is_timeout
from megaflow.futures import RunningLoop
from megaflow.models.chat.conversation import Message
from megaflow.packing.prefixes import common_length
from megaflow.rewards.verdicts import Failure, Verdict, in_json_types, to_verdict
from megaflow.sampling.messages import Request, Response

type Generate = Callable[[Assignment, Request], Awaitable[Response]]

_BRANCH = "\n\n[branch]\n"
_LONG_BLOCK_S = 1.0
_BLOCKED_SHARE = 0.1  # of an episode's time, from which on the block and not the episode is to blame for a timeout


class Ending(NamedTuple):
    """How an agent has ended."""

    verdict: Verdict | None = None  # its own
    failure: str | None = None  # of the kinds in `algorithms.failures`
    reason: str | None = None  # of a failure that the user should hear of


def record_of(
    episode: Recorder, messages: Sequence[Message], ending: Ending, reader: ReplyReader, tokenizer: Any
) -> AgentRecord:
    """Describe an episode. The `messages` are those of its last call."""
    calls = [call for call in episode.calls if not call.part]
    remarks = episode.remarks
    turn_rewards = [call.reward for call in calls if call.reward is not None]
    words = [reader.own_words(call) for call in calls]
    for_reward = {
        "num_turns": remarks.counts.pop("num_turns", 0) or 2 * len(calls),  # as in verl, with the prompt as a turn
        "tool_rewards": remarks.tool_rewards,
        "turn_scores": turn_rewards,
        "messages": list(messages),
    }
    rows = episode.rows()
    own_rows = [row for row in rows if not row.part]
    record: AgentRecord = {
        "verdict": ending.verdict,
        "failure": ending.failure,
        "turn_rewards": turn_rewards,  # a loop's extra fields can replace those in extra_info, but not these
        "own_words": "\n".join(words),
        "last_words": words[-1],
        "text": _text(own_rows, tokenizer),
        "last_row": max(range(len(own_rows)), key=lambda place: own_rows[place].last_call),
        "extra_info": in_json_types(for_reward | remarks.extra_fields),
        "tokens": episode.tokens,
        "counts": dict(remarks.counts),
        "metrics": remarks.metrics,
        "parts": [
            {"verdict": verdict, "text": _text([row for row in rows if row.part == part], tokenizer)}
            for part, verdict in enumerate(episode.other_verdicts, 1)
        ],
        "sampling_seconds": episode.sampling_seconds,
        "tool_seconds": remarks.tool_seconds,
        "reusable_tokens": sum(call.reusable_tokens for call in calls),
        "reused_tokens": sum(min(call.response.cached_tokens, call.reusable_tokens) for call in calls),
    }
    return without_secrets(record)


def _text(rows: list[Trajectory], tokenizer: Any) -> str:
    return _BRANCH.join(tokenizer.batch_decode(_new_tokens(rows), skip_special_tokens=True))


def _new_tokens(rows: list[Trajectory]) -> list[list[int]]:
    """Return each row from where it parts with the row before it. The first starts after its prompt."""
    shown = []
    before = rows[0].prompt
    for row in rows:
        start = common_length(before, row.prompt)
        shown.append([*row.prompt[start:].tolist(), *row.response.tolist()])
        before = np.concatenate([row.prompt, row.response])
    return shown


class _LeftOut(Exception):
    """The episode has failed, and the model cannot have caused that."""


class EpisodeRunner:
    """Plays episodes within their deadlines, and turns each into an `Outcome`. Its coroutines run on `loop`."""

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
        self._blocks = BlockWatch(self._users_loop, min(_LONG_BLOCK_S, _BLOCKED_SHARE * keys.agent.timeout_s))
        self._watching = self.loop.submit(self._blocks.watch())
        self._endpoint = Endpoint(log=partial(print, flush=True))
        self.base_url = f"http://{self.loop.run_until_complete(self._endpoint.start(host))}/v1"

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

    async def run(self, assignment: Assignment) -> Outcome:
        self._wanted.add(assignment.number)
        async with self._room:
            try:
                return await self._play(assignment)
            except _LeftOut as failure:
                return FailedEpisode(assignment.number, scrubbed(str(failure)))
            except Exception:
                if assignment.number not in self._wanted:
                    return FailedEpisode(assignment.number, GIVEN_UP)
                return FailedEpisode(assignment.number, scrubbed(traceback.format_exc().strip()))
            finally:
                self._wanted.discard(assignment.number)

    async def _play(self, assignment: Assignment) -> FinishedEpisode:
        if assignment.number not in self._wanted:
            raise _LeftOut(GIVEN_UP)
        loops = self._loops
        task = copy.deepcopy(assignment.task)  # a group's episodes may have come with the same objects
        row = Columns(task.row, self._setup.config.data).conversation([])
        task.tools = list(map(dict, row.tools)) or [
            tool.schema for tool in tools_for(task.extra_info, loops.tools).values()
        ]
        generate = partial(self._generate_if_wanted, assignment)
        episode = Recorder(generate, assignment.sampling, assignment.seed, self._limits, assignment.prompt)
        chat = Chat(episode, loops.renderer, loops.reader, row.options, self._keys.keep_reasoning)
        agent = loops.agent_for(task.row)
        ending = Ending()
        try:
            if agent is None:
                await episode.sample(assignment.prompt)
            else:
                ending = await self._ending(assignment.number, agent, task, episode, chat)
        finally:
            await episode.close()
        if not episode.calls:
            cause = ending.reason or episode.limit or "it never called it"
            raise _LeftOut(f"the agent got no reply from the model: {cause}")
        record = record_of(episode, chat.messages, ending, loops.reader, self._setup.tokenizer)
        remarks = episode.remarks
        reason = ending.reason and scrubbed(ending.reason)
        return FinishedEpisode(
            assignment.number, episode.rows(), episode.is_truncated, record, remarks.notes, remarks.tool_runs, reason
        )

    async def _generate_if_wanted(self, assignment: Assignment, request: Request) -> Response:
        if assignment.number not in self._wanted:
            raise EpisodeLimit(GIVEN_UP)
        return await self._generate(assignment, request)

    async def _ending(self, number: int, agent: Agent, task: AgentTask, episode: Recorder, chat: Chat) -> Ending:
        """Run the agent. A failure counts against the model unless it is known that the model cannot have caused it."""
        api_key = f"sk-{secrets.token_hex(24)}"
        admission = Admission(chat)
        model = AgentModel(episode, chat, self.base_url, api_key)
        deadline = asyncio.timeout(self._keys.timeout_s)
        blocked_before = self._blocks.seconds
        self._endpoint.served[api_key] = admission
        try:
            async with deadline:
                self._deadlines[number] = deadline
                return _returned(await asyncio.wrap_future(self._users_loop.submit(_guarded(agent, task, model))))
        except Exception as error:
            if number not in self._wanted:
                raise _LeftOut(GIVEN_UP) from None
            if deadline.expired():
                return self._overdue(self._blocks.seconds - blocked_before)
            if _is_all(error, EpisodeLimit):
                episode.limit = episode.limit or str(error)  # a call beside the refused one may have gone on since
                return Ending(failure=UNFINISHED)
            if _is_all(error, InfrastructureError) or _is_outage(error):
                raise _LeftOut(users_traceback(error)) from None
            if episode.limit and admission.was_refused:  # a harness then fails in a way of its own
                return Ending(failure=UNFINISHED)
            if _is_all(error, PolicyError) and episode.calls:
                return Ending(failure=POLICY)
            reason = users_traceback(error)
            if admission.bad_request:  # what the model had written may have made it so
                reason = f"the endpoint refused its last request: {admission.bad_request}\n{reason}"
            return Ending(failure=AGENT, reason=reason)
        finally:
            self._deadlines.pop(number, None)
            del self._endpoint.served[api_key]

    def _overdue(self, blocked_s: float) -> Ending:
        limit = f"rollout.agent.timeout_s={self._keys.timeout_s:g}"
        if blocked_s < _BLOCKED_SHARE * self._keys.timeout_s:
            return Ending(failure=AGENT, reason=f"it ran past {limit}")
        raise _LeftOut(
            f"an `async` function blocked the event loop that a worker's episodes share, so they stood still for "
            f"{blocked_s:.1f} s of {limit}. Await the call, hand it to asyncio.to_thread, or drop the `async`. "
            f"It is in:\n{self._blocks.place}"
        )


async def _guarded(agent: Agent, task: AgentTask, model: AgentModel) -> Any:
    """Run an agent, and make ordinary errors of those that asyncio would not hand on."""
    try:
        return await agent(task, model)
    except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
        raise RuntimeError(f"the agent ended with {error!r}") from error


def _is_all(error: BaseException, kind: type[Exception]) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(_is_all(inner, kind) for inner in error.exceptions)
    return isinstance(error, kind)


def _is_outage(error: BaseException) -> bool:
    """Say whether a service or the system has failed. A missing file or a broken pipe may be the model's doing."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_outage, error.exceptions))
    if isinstance(error, URLError) and isinstance(error.reason, OSError):
        return _is_outage(error.reason)
    names = [kind.__name__ for kind in type(error).__mro__]
    if type(error) is OSError:
        return error.errno not in (errno.ENAMETOOLONG, errno.E2BIG, errno.EINVAL, errno.ENOEXEC)
    has_no_connection = any(name.endswith(("ConnectionError", "ConnectError", "gaierror")) for name in names)
    return has_no_connection and not isinstance(error, BrokenPipeError) and not is_timeout(error)


def _returned(result: Any) -> Ending:
    verdict = None if result is None else to_verdict(result)
    if isinstance(verdict, Failure):
        reason = (
            f"the agent returned {verdict.detail}; it should return a finite number, a dict with one under 'score', "
            "or None"
        )
        return Ending(failure=AGENT, reason=reason)
    return Ending(verdict)
