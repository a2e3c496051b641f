"""What a verl loop calls during an episode: `server_manager`, `ToolParser` and the run's tools.

They use the same recorder, reader of replies, time limits and counts as every other agent.
"""

import dataclasses
import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel

from megaflow.agents.chat import AgentModel
from megaflow.agents.recorder import ModelCall
from megaflow.agents.replies import ReplyReader
from megaflow.agents.requests import checked_limits
from megaflow.agents.task import ChatReply, ToolCall
from megaflow.agents.threads import call_in_own_thread
from megaflow.agents.tools.kinds import AgentData, Tool, ToolResult, instance_as_tool, result_of
from megaflow.agents.tools.loop import ToolCaller
from megaflow.agents.tools.verl import OpenAIFunctionToolSchema, ToolResponse, as_plain_schema
from megaflow.config.schema.agent import MultiTurnConfig
from megaflow.config.secrets import without_secrets
from megaflow.errors import InfrastructureError, PolicyError
from megaflow.models.chat import probes
from megaflow.models.chat.renderer import Renderer
from megaflow.sampling.messages import Response

TEXT_ALONE = "megaflow trains on text alone"

type VerlsResult = tuple[ToolResponse, float, dict[str, Any]]

CONFIGURED: dict[Path, list[Any]] = {}  # the run's tools, by the file that lists them


class TokenOutput(BaseModel):
    token_ids: list[int]
    log_probs: list[float] | None = None
    stop_reason: str | None = "completed"
    routed_experts: Any = None  # the episode's record has them
    num_preempted: int | None = 0
    extra_fields: dict[str, Any] = {}


class LoopCall(NamedTuple):
    """A call of the model, as the loop knows it."""

    call: ModelCall
    asked: np.ndarray | None  # the loop's prompt, if the model got it with a secret hidden

    @property
    def path(self) -> np.ndarray:
        return self.call.path if self.asked is None else np.concatenate([self.asked, self.call.response.tokens])


@dataclasses.dataclass
class LoopEpisode:
    """What the objects of verl's API share within one episode. A loop may keep those for longer, on its class."""

    model: AgentModel
    renderer: Renderer
    reader: ReplyReader
    keys: MultiTurnConfig
    vocab: int
    tools: list[dict[str, Any]]  # the schemas that the model was last shown, or else the row's
    calls: list[LoopCall] = dataclasses.field(default_factory=list)
    counted: set[int] = dataclasses.field(default_factory=set)  # the calls whose tool calls are in the metrics
    outage: InfrastructureError | None = None  # a tool's, which verl's own loop would tell the model and go on


CURRENT: ContextVar[LoopEpisode] = ContextVar("episode")


def current_episode() -> LoopEpisode:
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError("this works only within an agent loop's `run`, and on its event loop") from None


class ServerManager:
    """verl's `server_manager`, through which a loop samples in token ids."""

    async def generate(
        self, request_id: Any = None, *, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **others: Any
    ) -> TokenOutput:
        """Sample with the run's own settings. Only the stops and the length are taken from `sampling_params`."""
        current = current_episode()
        episode = current.model.episode
        if current.outage:
            raise current.outage
        if any(others.get(name) for name in ("image_data", "video_data", "audio_data")):
            raise ValueError(TEXT_ALONE)
        if not len(prompt_ids) or not 0 <= min(prompt_ids) <= max(prompt_ids) < current.vocab:
            raise ValueError(f"prompt_ids should be one or more token ids from 0 to {current.vocab - 1}")
        length = sampling_params.get("max_new_tokens", sampling_params.get("max_tokens"))
        if length is not None and length < 1:
            raise episode.refuse("the loop asks for no more tokens")
        stop = sampling_params.get("stop") or ()
        stops, length = checked_limits(stop if isinstance(stop, str) else list(stop), length and int(length))
        stop_tokens = [int(token) for token in sampling_params.get("stop_token_ids") or ()]
        asked = np.array(prompt_ids, np.int32)
        prompt = _without_secrets(asked, current)
        call = await current.model.on_episodes_loop(
            episode.sample(prompt, length, stops, stop_tokens), episode.take_back
        )
        current.calls.append(LoopCall(call, None if np.array_equal(prompt, asked) else asked))
        return TokenOutput(token_ids=call.response.tokens.tolist(), log_probs=call.response.log_probs.tolist())


def _without_secrets(asked: np.ndarray, current: LoopEpisode) -> np.ndarray:
    """Hide secrets in what a prompt adds to an earlier call, since a loop may tokenise its tools' replies itself."""
    known = np.empty(0, np.int32)
    for earlier in reversed(current.calls):
        if np.array_equal(asked[: len(earlier.path)], earlier.path):
            known, asked = earlier.call.path, asked[len(earlier.path) :]
            break
    encoder = current.renderer.encoder
    text = encoder.decode(asked.tolist())
    if (hidden := without_secrets(text)) != text:
        current.model.conversation.note_secret()
        asked = np.array(encoder.encode([hidden])[0], np.int32)
    return np.concatenate([known, asked])


class FunctionCall(BaseModel):
    name: str
    arguments: str  # in JSON
    tool_call_id: str | None = None

    @classmethod
    def of(cls, call: ToolCall) -> "FunctionCall":
        return cls(name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False), tool_call_id=call.id)


class ToolParser:
    """Unless a loop has registered a parser of its own under a name, it gets this, which reads the template's calls."""

    registered: ClassVar[dict[str, type["ToolParser"]]] = {}

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @classmethod
    def register(cls, name: str) -> Callable[[type["ToolParser"]], type["ToolParser"]]:
        def add(parser: type[ToolParser]) -> type[ToolParser]:
            cls.registered[name] = parser
            return parser

        return add

    @classmethod
    def get_tool_parser(cls, name: str | None, tokenizer: Any) -> "ToolParser":
        return cls.registered.get(name or "", ToolParser)(tokenizer)

    @property
    def stop_token_ids(self) -> list[int]:
        """Return none: sampling already stops at each token with which the template ends a turn."""
        return []

    async def extract_tool_calls(
        self, responses_ids: Sequence[int], tools: Any = None
    ) -> tuple[str, list[FunctionCall]]:
        """Return a turn's text and calls. As in verl, a call that cannot be read is none; here it is counted."""
        if not len(responses_ids):
            return "", []
        reply = await read_turn(responses_ids, tools)
        return reply.message["content"], list(map(FunctionCall.of, reply.tool_calls))


async def read_turn(ids: Sequence[int], tools: Any) -> ChatReply:
    """Read a turn of the current episode, and count its calls."""
    current = current_episode()
    schemas = [as_plain_schema(tool) for tool in tools or ()] or _shown_tools()
    await current.reader.prepare_for(schemas)
    call = _call_that_sampled(np.array(ids, np.int32))
    reply = current.reader.read(call, current.model.episode.seed, (), schemas)
    if call.number not in current.counted:
        current.counted.add(call.number)
        current.model.episode.remarks.counts.update(reply.counts)
    return reply


def latest_tool_calls() -> list[ToolCall]:
    current = current_episode()
    if not current.calls:
        return []
    return current.reader.read(current.calls[-1].call, current.model.episode.seed, (), _shown_tools()).tool_calls


def _shown_tools() -> list[dict[str, Any]]:
    """Where a loop names no tools, any will do for a format that marks its calls."""
    return current_episode().tools or [probes.TOOL]


def _call_that_sampled(ids: np.ndarray) -> ModelCall:
    """Return the call with this reply. If the loop has changed the reply, it stands in the latest call's place."""
    calls = [each.call for each in current_episode().calls]
    for call in reversed(calls):
        if np.array_equal(call.response.tokens, ids):
            return call
    prompt, number = (calls[-1].prompt, calls[-1].number) if calls else (ids[:0], -1)
    return ModelCall(
        number, np.concatenate([prompt, ids]), Response(ids, np.zeros(len(ids)), False, 0, 0), None, 0, None
    )


class FunctionTool:
    """A tool with no life cycle: a function, or a tool of an MCP server."""

    def __init__(self, tool: Tool) -> None:
        self.name = tool.name
        self.tool_schema = OpenAIFunctionToolSchema.model_validate(tool.schema)
        self.megaflow_tool = tool

    async def call(self, parameters: dict[str, Any]) -> VerlsResult:
        tool = self.megaflow_tool

        async def run() -> ToolResult:
            return await tool.run(tool.checked(parameters), AgentData([], {}, {}, ""))

        return in_verls_form(await _watched(self.name, run))


class _WatchedTool:
    """Stands for an instance of a `BaseTool`, whose own attributes and methods a loop may use."""

    def __init__(self, tool: Tool) -> None:
        vars(self)["megaflow_tool"] = tool

    def __getattr__(self, name: str) -> Any:
        return getattr(self.megaflow_tool.instance, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.megaflow_tool.instance, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # which `isinstance` asks for
        return type(self.megaflow_tool.instance)

    async def create(self, *arguments: Any, **options: Any) -> Any:
        tool = self.megaflow_tool.instance
        return await _watched(
            self.name, lambda: call_in_own_thread(tool.create, *arguments, **options), counts_success=False
        )

    async def execute(self, *arguments: Any, **options: Any) -> Any:
        tool = self.megaflow_tool.instance
        return await _watched(self.name, lambda: call_in_own_thread(tool.execute, *arguments, **options))


@dataclasses.dataclass
class ToolListWrap:
    tools: list[Any]


def for_loops(tool: Tool) -> Any:
    return FunctionTool(tool) if tool.instance is None else _WatchedTool(tool)


def from_loops(tool: Any) -> Tool:
    """Return the tool that stands behind one in a loop's `tools`, which the loop may also have made itself."""
    own: Tool | None = inspect.getattr_static(tool, "megaflow_tool", None)
    return own or instance_as_tool(tool)


def in_verls_form(result: ToolResult) -> VerlsResult:
    return ToolResponse(text=result.text), result.reward or 0.0, dict(result.metrics or {})


def normalize_function_tool_return(returned: Any) -> VerlsResult:
    return in_verls_form(result_of(returned))


def initialize_tools_from_config(tools_config_file: Any) -> list[Any]:
    """Older loops load the tools themselves. They get those that the run has loaded from that file."""
    path = Path(tools_config_file).expanduser().resolve()
    if path not in CONFIGURED:
        raise ValueError(f"{tools_config_file} is not rollout.multi_turn.tool_config_path, the one file of tools")
    return list(CONFIGURED[path])


async def _watched[Result](name: str, run: Callable[[], Awaitable[Result]], counts_success: bool = True) -> Result:
    """Run a tool's code with the built-in loop's time limit and counts."""
    current = current_episode()
    remarks = current.model.episode.remarks
    try:
        return await ToolCaller(current.keys, remarks).watched(name, run, counts_success)
    except InfrastructureError as error:
        current.outage = error
        raise
    except PolicyError:
        remarks.counts["bad_calls"] += 1
        raise
