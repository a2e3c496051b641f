"""verl's two built-in loops, for loops that subclass them. Their methods have verl's names and arguments."""

import asyncio
import dataclasses
import enum
import json
from typing import Any

from megaflow.agents.task import ToolCall, UnreadableCall
from megaflow.agents.tools.loop import ToolCaller, tools_for
from megaflow.agents.tools.verl import as_plain_schema
from megaflow.agents.verl.loops import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, Merged, simple_timer
from megaflow.agents.verl.services import (
    FunctionCall,
    ToolListWrap,
    ToolParser,
    VerlsResult,
    current_episode,
    from_loops,
    in_verls_form,
    read_turn,
)


class AgentState(enum.Enum):
    PENDING = "pending"
    GENERATING = "generating"
    PROCESSING_TOOLS = "processing_tools"
    TERMINATED = "terminated"


@dataclasses.dataclass(eq=False)
class ToolLoopData:
    """verl's `AgentData`: the state of one episode, which tools get too."""

    messages: list[dict[str, Any]]
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    mm_processor_kwargs: Any = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    request_id: str = ""
    tools_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    prompt_ids: list[int] = dataclasses.field(default_factory=list)  # the whole sequence so far
    response_ids: list[int] = dataclasses.field(default_factory=list)  # of the latest turn
    response_mask: list[int] = dataclasses.field(default_factory=list)
    response_logprobs: list[float] = dataclasses.field(default_factory=list)
    turn_scores: list[float] = dataclasses.field(default_factory=list)
    tool_rewards: list[float] = dataclasses.field(default_factory=list)
    user_turns: int = 0
    assistant_turns: int = 0
    tool_calls: list[FunctionCall] = dataclasses.field(default_factory=list)
    # By their places among the latest turn's calls.
    unreadable_calls: dict[int, UnreadableCall] = dataclasses.field(default_factory=dict)
    routed_experts: Any = None
    mm_processor_output: Any = None
    extra_fields: dict[str, Any] = dataclasses.field(default_factory=dict)

    def take(self, merged: Merged) -> None:
        result, self.response_mask, log_probs = merged
        self.prompt_ids = result.token_ids
        self.response_logprobs = log_probs or []

    def output(self) -> AgentLoopOutput:
        start = len(self.prompt_ids) - len(self.response_mask)
        return AgentLoopOutput(
            prompt_ids=self.prompt_ids[:start],
            response_ids=self.prompt_ids[start:],
            response_mask=self.response_mask,
            response_logprobs=self.response_logprobs,
            num_turns=1 + self.assistant_turns + self.user_turns,
            metrics=AgentLoopMetrics(**self.metrics),
            extra_fields=self.extra_fields | {"turn_scores": self.turn_scores, "tool_rewards": self.tool_rewards},
        )


async def _sample_turn(loop: AgentLoopBase, data: ToolLoopData, sampling_params: dict[str, Any]) -> None:
    with simple_timer("generate_sequences", data.metrics):
        turn = await loop.server_manager.generate(
            request_id=data.request_id, prompt_ids=data.prompt_ids, sampling_params=sampling_params
        )
    data.response_ids = turn.token_ids
    data.assistant_turns += 1
    so_far = data.response_mask, data.response_logprobs
    data.take(await loop.ct_merge_assistant_token(data.prompt_ids, turn.token_ids, *so_far, turn.log_probs))


class SingleTurnAgentLoop(AgentLoopBase):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.prompt_length = self.rollout_config.prompt_length
        self.response_length = self.rollout_config.response_length

    async def run(self, sampling_params: dict[str, Any], priority: int = 0, **row: Any) -> AgentLoopOutput:
        data = ToolLoopData(list(row["raw_prompt"]))
        data.prompt_ids = await self.ct_build_initial_tokens(data.messages)
        await _sample_turn(self, data, sampling_params)
        return data.output()


class ToolAgentLoop(AgentLoopBase):
    """It calls tools as the built-in loop does, and answers each call, also one that cannot be read."""

    def __init__(self, *arguments: Any, tools: ToolListWrap | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        keys = self.rollout_config.multi_turn
        self.prompt_length = self.rollout_config.prompt_length
        self.response_length = self.rollout_config.response_length
        self.max_assistant_turns = keys.max_assistant_turns
        self.max_user_turns = keys.max_user_turns
        self.max_parallel_calls = keys.max_parallel_calls
        self.max_tool_response_length = keys.max_tool_response_length
        self.tool_response_truncate_side = keys.tool_response_truncate_side
        self.tool_parser_name = keys.format
        self.tool_parser = ToolParser.get_tool_parser(keys.format, self.tokenizer)
        self.tools = {tool.name: tool for tool in (tools.tools if tools else ())}
        self.tool_schemas = [from_loops(tool).schema for tool in self.tools.values()]

    async def run(self, sampling_params: dict[str, Any], priority: int = 0, **row: Any) -> AgentLoopOutput:
        identity = f"{current_episode().model.episode.seed:016x}"
        data = ToolLoopData(list(row["raw_prompt"]), request_id=identity, tools_kwargs=row.get("tools_kwargs") or {})
        selected = tools_for(row.get("extra_info"), self.tools)
        schemas = self.tool_schemas
        if len(selected) < len(self.tools):
            schemas = [as_plain_schema(tool.tool_schema) for tool in selected.values()]
        vars(data).update(_active_tools=selected, _active_tool_schemas=schemas)  # where verl's subclasses look
        state = AgentState.PENDING
        while state is not AgentState.TERMINATED:
            match state:
                case AgentState.PENDING:
                    state = await self._handle_pending_state(data, sampling_params)
                case AgentState.GENERATING:
                    state = await self._handle_generating_state(data, sampling_params)
                case AgentState.PROCESSING_TOOLS:
                    state = await self._handle_processing_tools_state(data)
                case _:
                    raise ValueError(f"{state!r} is no AgentState")
        return data.output()

    async def _handle_pending_state(self, agent_data: ToolLoopData, sampling_params: dict[str, Any]) -> AgentState:
        agent_data.prompt_ids = await self.ct_build_initial_tokens(agent_data.messages, self._schemas_of(agent_data))
        return AgentState.GENERATING

    async def _handle_generating_state(
        self, agent_data: ToolLoopData, sampling_params: dict[str, Any], ignore_termination: bool = False
    ) -> AgentState:
        stop_tokens = [*(sampling_params.get("stop_token_ids") or ()), *self.tool_parser.stop_token_ids]
        await _sample_turn(self, agent_data, sampling_params | {"stop_token_ids": stop_tokens})
        schemas = [tool.tool_schema for tool in self._tools_of(agent_data).values()]
        content, agent_data.tool_calls = await self.tool_parser.extract_tool_calls(agent_data.response_ids, schemas)
        if type(self.tool_parser) is ToolParser:
            calls = enumerate((await read_turn(agent_data.response_ids, schemas)).calls)
            agent_data.unreadable_calls = {place: call for place, call in calls if isinstance(call, UnreadableCall)}
        agent_data.messages.append(self._build_assistant_message(content, agent_data))
        if not (agent_data.tool_calls or agent_data.unreadable_calls):
            return AgentState.TERMINATED
        is_full = len(agent_data.response_mask) >= self.response_length and not ignore_termination
        has_no_turn = agent_data.assistant_turns >= (self.max_assistant_turns or float("inf"))
        if is_full or has_no_turn or agent_data.user_turns >= (self.max_user_turns or float("inf")):
            current_episode().model.episode.refuse("the episode has no room for its tools' replies")
            return AgentState.TERMINATED
        return AgentState.PROCESSING_TOOLS

    async def _handle_processing_tools_state(self, agent_data: ToolLoopData) -> AgentState:
        current = current_episode()
        caller = self._caller()
        before = list(agent_data.messages)

        async def answer(place: int, call: FunctionCall) -> str:
            if refusal := caller.refusal_at(place):
                return refusal
            response, reward, _ = await self._call_tool(call, agent_data.tools_kwargs, agent_data)
            self._assert_mm_supported(bool(response.image or response.video))
            if reward is not None:
                agent_data.tool_rewards.append(reward)
            return response.text or ""

        with simple_timer("tool_calls", agent_data.metrics):
            texts = await asyncio.gather(*(answer(place, call) for place, call in enumerate(agent_data.tool_calls)))
        calls: list[ToolCall | UnreadableCall] = [
            ToolCall(call.tool_call_id or "", call.name, {}) for call in agent_data.tool_calls
        ]
        for place, unreadable in agent_data.unreadable_calls.items():
            calls.insert(place, unreadable)
            texts.insert(place, caller.about_unreadable(unreadable))
        agent_data.messages += current.model.conversation.answering(calls, texts)
        so_far = agent_data.prompt_ids, agent_data.response_mask, agent_data.response_logprobs
        merged = await self.ct_merge_context_msg(before, agent_data.messages, *so_far, self._schemas_of(agent_data))
        if len(merged[1]) >= self.response_length:
            return AgentState.TERMINATED
        agent_data.take(merged)
        agent_data.user_turns += 1
        return AgentState.GENERATING

    def _build_assistant_message(self, content: str, agent_data: ToolLoopData) -> dict[str, Any]:
        calls = [
            {"type": "function", "id": call.tool_call_id, "function": {"name": call.name, "arguments": _decoded(call)}}
            for call in agent_data.tool_calls
        ]
        return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})

    async def _call_tool(
        self, tool_call: FunctionCall, tools_kwargs: dict[str, Any], agent_data: ToolLoopData
    ) -> VerlsResult:
        tools = {name: from_loops(tool) for name, tool in self._tools_of(agent_data).items()}
        given: Any = agent_data
        if tools_kwargs is not agent_data.tools_kwargs:
            given = dataclasses.replace(agent_data, tools_kwargs=tools_kwargs)
        call = ToolCall(tool_call.tool_call_id or "", tool_call.name, _decoded(tool_call))
        return in_verls_form(await self._caller().answer(call, tools, given))

    def _caller(self) -> ToolCaller:
        """Return a caller with this loop's limits, which a subclass may have changed."""
        current = current_episode()
        names = "max_parallel_calls", "max_tool_response_length", "tool_response_truncate_side"
        keys = dataclasses.replace(current.keys, **{name: getattr(self, name) for name in names})
        return ToolCaller(keys, current.model.episode.remarks)

    def _tools_of(self, agent_data: ToolLoopData) -> dict[str, Any]:
        return getattr(agent_data, "_active_tools", self.tools)

    def _schemas_of(self, agent_data: ToolLoopData) -> list[Any]:
        return getattr(agent_data, "_active_tool_schemas", self.tool_schemas)


def _decoded(call: FunctionCall) -> dict[str, Any]:
    """Return a call's arguments. A loop's own parser may give text that is none, which the schema's check refuses."""
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"unreadable": call.arguments}
