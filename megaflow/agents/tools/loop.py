"""The built-in tool loop. What goes wrong in a call becomes a message to the model, and no call is made twice."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from megaflow.agents.episode import Remarks
from megaflow.agents.model import AgentModel
from megaflow.agents.task import AgentTask, ToolCall
from megaflow.agents.threads import users_traceback
from megaflow.agents.tools.kinds import AgentData, ReportedError, Tool
from megaflow.config.schema.agent import MultiTurnConfig
from megaflow.config.secrets import scrubbed, without_secrets
from megaflow.errors import InfrastructureError, PolicyError, UserError, is_timeout
from megaflow.rewards.verdicts import Failure, to_verdict

_UNREADABLE = "Error: the tool call could not be read. Write it again, in the format that you were shown."
_MOST_CHARACTERS_A_TOKEN = 64
_CUT = "...(truncated)..."


def tools_for(extra_info: Any, tools: Mapping[str, Tool]) -> dict[str, Tool]:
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
    caller = _ToolCaller(keys, tools, agent_data, remarks)
    rounds = 0
    while True:
        reply = await model.chat(messages, schemas)
        messages.append(reply.message)
        if not (reply.tool_calls or reply.has_unreadable_call):
            return
        if rounds == keys.max_user_turns or rounds + 1 == keys.max_assistant_turns:  # no one would read the answers
            raise model.episode.refuse(f"the episode has had its {rounds + 1} turn(s)")
        rounds += 1
        if reply.has_unreadable_call:  # many templates refuse a tool's message that follows no call
            messages.append({"role": "user", "content": _UNREADABLE})
            continue
        began = time.monotonic()
        answers = await asyncio.gather(*(caller.answer(index, call) for index, call in enumerate(reply.tool_calls)))
        remarks.tool_seconds += time.monotonic() - began
        budget = model.episode.sampling.max_tokens
        if sum(map(len, answers)) > _MOST_CHARACTERS_A_TOKEN * budget:  # to tokenise them would hold up every episode
            raise model.episode.refuse(f"the tools' replies are longer than the episode's {budget} tokens")
        for call, answer in zip(reply.tool_calls, answers, strict=True):
            messages.append({"role": "tool", "content": answer, "name": call.name, "tool_call_id": call.id})


class _ToolCaller:
    def __init__(
        self, keys: MultiTurnConfig, tools: Mapping[str, Tool], agent_data: AgentData, remarks: Remarks
    ) -> None:
        self._keys = keys
        self._tools = tools
        self._agent_data = agent_data
        self._remarks = remarks

    async def answer(self, index: int, call: ToolCall) -> str:
        """Return the message for the call that has this place in its turn."""
        try:
            text = await self._run(self._tool_for(index, call), call.arguments)
        except PolicyError as error:
            self._remarks.counts["bad_calls"] += 1
            text = scrubbed(f"Error: {error}")
        return self._shortened(text)

    def _tool_for(self, index: int, call: ToolCall) -> Tool:
        most = self._keys.max_parallel_calls
        if most is not None and index >= most:
            self._remarks.notes.add(f"a call was not run, since rollout.multi_turn.max_parallel_calls={most}")
            raise PolicyError(f"this call was not run, since a turn may make only {most}.")
        if call.name not in self._tools:
            raise PolicyError(f"there is no tool {call.name!r:.60}. The tools are {', '.join(self._tools)}.")
        return self._tools[call.name]

    async def _run(self, tool: Tool, arguments: Mapping[str, Any]) -> str:
        remarks = self._remarks
        try:
            arguments = tool.checked(arguments)
        except PolicyError as error:
            raise PolicyError(f"bad arguments for {tool.name}: {error}.") from None
        deadline = asyncio.timeout(self._keys.tool_timeout_s)
        try:
            async with deadline:
                result = await tool.run(arguments, self._agent_data)
        except (PolicyError, InfrastructureError):
            raise
        except Exception as error:
            return self._failed(tool, error, deadline.expired())
        remarks.tool_runs.append((tool.name, None))
        if result.reward is not None:
            remarks.tool_rewards.append(_finite_reward(tool, result.reward))
        if result.note:
            remarks.notes.add(result.note)
        return result.text

    def _failed(self, tool: Tool, error: Exception, is_overdue: bool) -> str:
        """Count a tool's failure, and return the message for the model."""
        if is_overdue:
            detail = told = f"{tool.name} did not answer in {self._keys.tool_timeout_s:g} s."
        elif isinstance(error, ReportedError):
            detail = told = str(error)
        else:
            told = f"{type(error).__name__}: {error}"
            detail = users_traceback(error)
        print(f"the tool {tool.name} failed: {detail}", flush=True)
        self._remarks.counts["tool_timeouts" if is_overdue or is_timeout(error) else "tool_errors"] += 1
        self._remarks.tool_runs.append((tool.name, scrubbed(detail)))
        return scrubbed(f"Error: {told}")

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
