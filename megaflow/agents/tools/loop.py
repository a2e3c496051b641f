"""The built-in tool loop. What goes wrong in a call becomes a message to the model, and no call is made twice."""

import asyncio
import time
import traceback
from collections.abc import Mapping
from typing import Any

import jsonschema

from megaflow.agents.episode import Remarks
from megaflow.agents.model import AgentModel
from megaflow.agents.task import AgentTask, ToolCall
from megaflow.agents.tools.kinds import AgentData, LostServer, ReportedError, Tool
from megaflow.config.schema.agent import MultiTurnConfig
from megaflow.errors import UserError

_UNREADABLE = "Error: the tool call could not be read. Write it again, in the format that you were shown."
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
            remarks.counts["bad_calls"] += 1
            messages.append({"role": "user", "content": _UNREADABLE})
            continue
        began = time.monotonic()
        answers = await asyncio.gather(*(caller.answer(index, call) for index, call in enumerate(reply.tool_calls)))
        remarks.tool_seconds += time.monotonic() - began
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
        counts = self._remarks.counts
        counts["tool_calls"] += 1
        if objection := self._objection(index, call):
            counts["bad_calls"] += 1
            return self._shortened(f"Error: {objection}")
        deadline = asyncio.timeout(self._keys.tool_timeout_s)
        try:
            async with deadline:
                result = await self._tools[call.name].run(dict(call.arguments), self._agent_data)
        except LostServer:
            raise
        except Exception as error:
            if deadline.expired():
                counts["tool_timeouts"] += 1
                return f"Error: {call.name} did not answer in {self._keys.tool_timeout_s:g} s."
            counts["tool_errors"] += 1
            traceback.print_exc()
            kind = "" if isinstance(error, ReportedError) else f"{type(error).__name__}: "
            return self._shortened(f"Error: {kind}{error}")
        if result.reward is not None:
            self._remarks.tool_rewards.append(result.reward)
        return self._shortened(result.text)

    def _objection(self, index: int, call: ToolCall) -> str | None:
        if index >= self._keys.max_parallel_calls:
            return f"this call was not run, since a turn may make only {self._keys.max_parallel_calls}."
        if call.name not in self._tools:
            return f"there is no tool {call.name!r:.60}. The tools are {', '.join(self._tools)}."
        parameters = self._tools[call.name].schema["function"].get("parameters", {})
        for error in jsonschema.Draft202012Validator(parameters).iter_errors(call.arguments):
            # verl's tools are written to take a number where their schema says "string".
            if not (error.validator_value == "string" and type(error.instance) in (int, float)):
                return f"bad arguments for {call.name}: {error.message}."
        return None

    def _shortened(self, text: str) -> str:
        text = text.encode(errors="replace").decode()  # a file's name may hold half of a character
        kept = self._keys.max_tool_response_length
        if len(text) <= kept:
            return text
        self._remarks.counts["cut_tool_replies"] += 1
        head = {"left": 0, "middle": kept // 2, "right": kept}[self._keys.tool_response_truncate_side]
        return text[:head] + _CUT + text[len(text) - (kept - head) :]
