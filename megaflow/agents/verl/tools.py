"""The run's tools, as verl's loops call them. They have the time limit and the counts of the built-in loop's."""

import dataclasses
import inspect
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from megaflow.agents.threads import OwnThread
from megaflow.agents.tools.kinds import AgentData, Tool, ToolResult, instance_as_tool, result_of
from megaflow.agents.tools.loop import ToolCaller
from megaflow.agents.tools.verl import OpenAIFunctionToolSchema, ToolResponse
from megaflow.agents.verl.server import current_episode
from megaflow.errors import InfrastructureError, PolicyError

type VerlsResult = tuple[ToolResponse, float, dict[str, Any]]

CONFIGURED: dict[Path, list[Any]] = {}  # the run's tools, by the file that lists them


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
        return await _watched(self.name, self._method("create", arguments, options), counts_success=False)

    async def execute(self, *arguments: Any, **options: Any) -> Any:
        return await _watched(self.name, self._method("execute", arguments, options))

    def _method(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Callable[[], Awaitable[Any]]:
        async def run() -> Any:
            with OwnThread() as thread:
                return await thread.call(getattr(self.megaflow_tool.instance, name), *arguments, **options)

        return run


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
