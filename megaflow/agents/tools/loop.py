"""The built-in tool loop. What goes wrong in a call becomes a message to the model, and no call is made twice."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from megaflow.agents.chat import AgentModel
from megaflow.agents.recorder import Remarks
from megaflow.agents.task import AgentTask, ChatReply, ToolCall, UnreadableCall
from megaflow.agents.threads import users_traceback
from megaflow.agents.tools.kinds import AgentData, ReportedError, Tool, ToolResult
from megaflow.config.schema.agent import MultiTurnConfig
from megaflow.config.secrets import scrubbed, without_secrets
from megaflow.errors import InfrastructureError, PolicyError, UserError, is_timeout
from megaflow.rewards.verdicts import Failure, to_verdict

_MOST_CHARACTERS_A_TOKEN = 64
_CUT = "...(truncated)..."


class ToolFailure(Exception):
    """A tool has raised an exception or run out of time. It has been counted, and its text holds no secret."""


def tools_for[AnyTool](extra_info: Any, tools: Mapping[str, AnyTool]) -> dict[str, AnyTool]:
    """Return the tools that a row's `tool_selection` names, or all."""
    selection = extra_info.get("tool_selection") if isinstance(extra_info, dict) else None
    if selection is None or not tools:
        return dict(tools)
    names = [selection] if isinstance(selection, str) else list(selection)
    if unknown := [name for name in names if name not in tools]:
        raise UserError(f"extra_info.tool_selection names {unknown[0]!r}, but the tools are {', '.join(tools)}")
    return {name: tools[name] for name in names}


async def run_tool_loop(keys: MultiTurnConfig, tools: Mapping[str, Tool], task: AgentTask, model: AgentModel) -> None:
    remarks = model.episode.remarks
    tools = tools_for(task.extra_info, tools)
    schemas = [tool.schema for tool in tools.values()]
    tools_kwargs = task.extra_info.get("tools_kwargs") if isinstance(task.extra_info, dict) else None
    messages = task.messages
    agent_data = AgentData(messages, tools_kwargs or {}, remarks.extra_fields, f"{model.episode.seed:016x}")
    caller = ToolCaller(keys, remarks)

    async def answer(call: ToolCall | UnreadableCall, reply: ChatReply) -> str:
        if isinstance(call, UnreadableCall):
            return caller.about_unreadable(call)
        if refusal := caller.refusal_at(reply.tool_calls.index(call)):
            return refusal
        result = await caller.answer(call, tools, agent_data)
        if result.reward is not None:
            remarks.tool_rewards.append(result.reward)
        return result.text

    rounds = 0
    while True:
        reply = await model.chat(messages, schemas)
        messages.append(reply.message)
        if not reply.calls:
            return
        if rounds == keys.max_user_turns or rounds + 1 == keys.max_assistant_turns:  # no one would read the answers
            raise model.episode.refuse(f"the episode has had its {rounds + 1} turn(s)")
        rounds += 1
        began = time.monotonic()
        answers = await asyncio.gather(*(answer(call, reply) for call in reply.calls))
        remarks.tool_seconds += time.monotonic() - began
        budget = model.episode.sampling.max_tokens
        if sum(map(len, answers)) > _MOST_CHARACTERS_A_TOKEN * budget:  # to tokenise them would hold up every episode
            raise model.episode.refuse(f"the tools' replies are longer than the episode's {budget} tokens")
        messages += model.conversation.answering(reply.calls, answers)


class ToolCaller:
    """Runs an episode's calls within the limits, and counts what goes wrong."""

    def __init__(self, keys: MultiTurnConfig, remarks: Remarks) -> None:
        self._keys = keys
        self._remarks = remarks

    def about_unreadable(self, call: UnreadableCall) -> str:
        return (
            f"Error: the tool call could not be read: {call.fault}. Write it again, in the format that you were shown."
        )

    def refusal_at(self, place: int) -> str | None:
        """Return the message for the call that has this place in its turn, if that is one too many."""
        most = self._keys.max_parallel_calls
        if most is None or place < most:
            return None
        self._remarks.counts["bad_calls"] += 1
        self._remarks.notes.add(f"a call was not run, since rollout.multi_turn.max_parallel_calls={most}")
        return f"Error: this call was not run, since a turn may make only {most}."

    async def answer(self, call: ToolCall, tools: Mapping[str, Tool], agent_data: AgentData) -> ToolResult:
        """Return a call's result. Its text is the message for the model, whatever has happened."""
        try:
            result = await self._run(call, tools, agent_data)
        except PolicyError as error:
            self._remarks.counts["bad_calls"] += 1
            result = ToolResult(scrubbed(f"Error: {error}"))
        except ToolFailure as failure:
            result = ToolResult(f"Error: {failure}")
        return result._replace(text=self._shortened(result.text))

    async def watched[Result](
        self, name: str, run: Callable[[], Awaitable[Result]], counts_success: bool = True
    ) -> Result:
        """Run a tool's code within the time limit. A failure that is the tool's own becomes a `ToolFailure`."""
        deadline = asyncio.timeout(self._keys.tool_timeout_s)
        try:
            async with deadline:
                result = await run()
        except InfrastructureError:
            raise
        except PolicyError:
            self._remarks.tool_runs.append((name, None))  # the tool has done its job
            raise
        except Exception as error:
            raise ToolFailure(self._failed(name, error, deadline.expired())) from None
        if counts_success:
            self._remarks.tool_runs.append((name, None))
        return result

    async def _run(self, call: ToolCall, tools: Mapping[str, Tool], agent_data: AgentData) -> ToolResult:
        if call.name not in tools:
            raise PolicyError(f"there is no tool {call.name!r:.60}. The tools are {', '.join(tools)}.")
        tool = tools[call.name]
        try:
            arguments = tool.checked(call.arguments)
        except PolicyError as error:
            raise PolicyError(f"bad arguments for {tool.name}: {error}.") from None
        result = await self.watched(tool.name, partial(tool.run, arguments, agent_data))
        if result.note:
            self._remarks.notes.add(result.note)
        if result.reward is None:
            return result
        return result._replace(reward=_finite_reward(tool, result.reward))

    def _failed(self, name: str, error: Exception, is_overdue: bool) -> str:
        """Count a tool's failure, and return what the model is told of it."""
        if is_overdue:
            detail = told = f"{name} did not answer in {self._keys.tool_timeout_s:g} s."
        elif isinstance(error, ReportedError):
            detail = told = str(error)
        else:
            told = f"{type(error).__name__}: {error}"
            detail = users_traceback(error)
        print(f"the tool {name} failed: {detail}", flush=True)
        self._remarks.counts["tool_timeouts" if is_overdue or is_timeout(error) else "tool_errors"] += 1
        self._remarks.tool_runs.append((name, scrubbed(detail)))
        return scrubbed(told)

    def _shortened(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # a file's name may hold half of a character
        kept = self._keys.max_tool_response_length
        if kept is None or len(text) <= kept:
            return text
        text = without_secrets(text)  # a part of one would not be found later
        self._remarks.counts["cut_tool_replies"] += 1
        self._remarks.notes.add(
            f"a tool's reply was cut to rollout.multi_turn.max_tool_response_length={kept} characters"
        )
        head = {"left": 0, "middle": kept // 2, "right": kept}[self._keys.tool_response_truncate_side]
        return text[:head] + _CUT + text[len(text) - (kept - head) :]


def _finite_reward(tool: Tool, reward: Any) -> float:
    verdict = to_verdict(reward)
    if isinstance(verdict, Failure):
        raise ValueError(f"the tool {tool.name} gave the reward {verdict.detail}; it should be a finite number or None")
    return float(verdict["score"])
