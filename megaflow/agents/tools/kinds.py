"""The three kinds of tool, behind one interface: functions, verl's classes, and those of an MCP server."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from megaflow.agents.threads import OwnThread
from megaflow.agents.verl.tools import SCHEMA_ATTRIBUTE, ToolResponse, as_plain_schema
from megaflow.errors import UserError

_MCP_START_S = 120
_IN_BACKGROUND: set[asyncio.Task[Any]] = set()  # the loop itself holds its tasks only weakly


@dataclass
class AgentData:
    """What verl's tools see of the episode. State that lasts from call to call goes in `extra_fields`."""

    messages: list[dict[str, Any]]
    tools_kwargs: Mapping[str, Any]
    extra_fields: dict[str, Any]
    request_id: str


class ToolResult(NamedTuple):
    text: str
    reward: float | None = None


class ReportedError(Exception):
    """A failure in a tool's own words."""


class LostServer(Exception):
    """A tool's server has ended. That is no fault of the model's, so it fails the episode."""


class Tool(NamedTuple):
    schema: dict[str, Any]
    run: Callable[[dict[str, Any], AgentData], Awaitable[ToolResult]]

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


def function_as_tool(function: Callable[..., Any]) -> Tool:
    async def run(arguments: dict[str, Any], agent_data: AgentData) -> ToolResult:
        inspect.signature(function).bind(**arguments)  # its message does not name the function's own file
        with OwnThread() as thread:
            return _result(await thread.call(function, **arguments))

    return Tool(getattr(function, SCHEMA_ATTRIBUTE), run)


def instance_as_tool(instance: Any) -> Tool:
    """Wrap a `BaseTool`. As in verl, each call creates, executes and releases."""
    schema = as_plain_schema(instance.tool_schema)

    async def call(arguments: dict[str, Any], agent_data: AgentData) -> ToolResult:
        options = agent_data.tools_kwargs.get(schema["function"]["name"]) or {}
        with OwnThread() as thread:
            created = await thread.call(instance.create, create_kwargs=options.get("create_kwargs") or {})
            identity = created[0] if isinstance(created, tuple) else created
            try:
                return _result(await thread.call(instance.execute, identity, arguments, agent_data=agent_data))
            finally:
                await thread.call(instance.release, identity)

    async def run(arguments: dict[str, Any], agent_data: AgentData) -> ToolResult:
        """Do not wait for the release after a timeout, since it has to wait for an `execute` that blocks."""
        task = _in_background(call(arguments, agent_data))
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    return Tool(schema, run)


async def mcp_tools(name: str, server: Any) -> list[Tool]:
    """Start an MCP server and return its tools. It ends with this process, which holds its standard input."""
    try:
        import mcp
    except ImportError:
        raise UserError(f"the MCP server {name!r} needs the package mcp, which is megaflow's extra `mcp`") from None
    if not isinstance(server, dict) or "command" not in server:
        raise UserError(f"the MCP server {name!r} should have a `command`; megaflow reaches servers over stdio only")
    connected: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()

    async def serve() -> None:
        try:
            settings = {key: server[key] for key in ("command", "args", "env", "cwd") if key in server}
            async with mcp.Client(mcp.StdioServerParameters(**settings)) as client:
                page = await client.list_tools()
                listed = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    listed += page.tools
                connected.set_result([_mcp_tool(name, client, tool) for tool in listed])
                await asyncio.Event().wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not connected.done():
                connected.set_exception(UserError(f"the MCP server {name!r} did not start: {error}"))

    _in_background(serve())
    try:
        return await asyncio.wait_for(connected, _MCP_START_S)
    except TimeoutError:
        raise UserError(f"the MCP server {name!r} did not list its tools in {_MCP_START_S} s") from None


def _mcp_tool(server_name: str, client: Any, listed: Any) -> Tool:
    from mcp.shared.exceptions import ConnectionClosedError

    async def run(arguments: dict[str, Any], agent_data: AgentData) -> ToolResult:
        try:
            result = await client.call_tool(listed.name, arguments)
        except ConnectionClosedError:
            raise LostServer(f"the MCP server {server_name!r} has ended") from None
        text = "\n".join(getattr(part, "text", f"[{part.type} left out]") for part in result.content)
        if result.is_error:
            raise ReportedError(text)
        return ToolResult(text)

    function = {"name": listed.name, "description": listed.description or "", "parameters": listed.input_schema}
    return Tool({"type": "function", "function": function}, run)


def _in_background[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _IN_BACKGROUND.add(task)
    task.add_done_callback(_IN_BACKGROUND.discard)
    return task


def _result(returned: Any) -> ToolResult:
    """Read a response, or a tuple of a response, its reward and its metrics."""
    response, reward = (*returned, None)[:2] if isinstance(returned, tuple) else (returned, None)
    if isinstance(response, ToolResponse):
        if response.image or response.video:
            raise ReportedError("the tool returned an image or a video, and the model reads text alone")
        response = response.text or ""
    text = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False, default=str)
    return ToolResult(text, None if reward is None else float(reward))
