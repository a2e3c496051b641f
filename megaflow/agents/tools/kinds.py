"""Load the config's tools behind one interface. There are three kinds: functions, verl's classes and MCP servers."""

import asyncio
import inspect
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
import referencing
import regex
from referencing.exceptions import Unresolvable

from megaflow.agents.files import AgentFiles, read_yaml
from megaflow.agents.threads import OwnThread, call_in_own_thread
from megaflow.agents.tools.verl import (
    SCHEMA_ATTRIBUTE,
    VERLS_ATTRIBUTE,
    OpenAIFunctionToolSchema,
    ToolResponse,
    as_plain_schema,
    tool_marker,
)
from megaflow.config.schema.agent import MultiTurnConfig
from megaflow.config.secrets import learn_secrets
from megaflow.errors import InfrastructureError, PolicyError, UserError, refuse

_DRAFTS = jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator
_REFUSING_NULL = "type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"

type _Keyword = Callable[..., Iterator[jsonschema.ValidationError] | None]
_MCP_START_S = 120
_TUPLE_NOTE = (
    "a tool returned a tuple, and the model gets all of it. To give a reward, return (ToolResponse(text=...), reward)"
)
_IN_BACKGROUND: set[asyncio.Task[Any]] = set()  # the loop itself holds its tasks only weakly

_CONFIG_KEY = "rollout.multi_turn.tool_config_path"
_FUNCTIONS_KEY = "rollout.multi_turn.function_tool_path"


def _validator_of(parameters: Mapping[str, Any]) -> Any:
    """Return a validator of a tool's arguments. Raises `jsonschema.SchemaError` if no draft takes the schema."""
    draft = _draft_of(parameters)
    keywords = {name: _or_null(draft.VALIDATORS[name]) for name in _REFUSING_NULL if name in draft.VALIDATORS}
    extended = jsonschema.validators.extend(draft, keywords | {"pattern": _pattern})
    own = {name: value for name, value in parameters.items() if name != "$schema"}  # which would undo `extend`
    return extended(own, registry=referencing.Registry())  # so that no `$ref` is fetched


def _draft_of(schema: Mapping[str, Any]) -> Any:
    """Return the draft that a schema names, or else the newest in which it is valid."""
    named = jsonschema.validators.validator_for(schema, default=None)
    errors = []
    for draft in [named] if named else _DRAFTS:
        try:
            draft.check_schema(schema, format_checker=None)  # its check of patterns knows only Python's own
            return draft
        except jsonschema.SchemaError as error:
            errors.append(error)
    raise errors[0]


def _or_null(keyword: _Keyword) -> _Keyword:
    """Add OpenAPI's `nullable`, with which transformers describes `int | None`."""

    def check(validator: Any, value: Any, instance: Any, schema: Mapping[str, Any]) -> Any:
        return None if instance is None and schema.get("nullable") else keyword(validator, value, instance, schema)

    return check


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _as_typed(value: Any, schema: Any) -> Any:
    """Turn 2.0 into 2 where the schema says integer. The schema accepts both, but the tool may not."""
    wanted = schema.get("type") if isinstance(schema, Mapping) else None
    if wanted == "integer" and type(value) is float and value.is_integer():
        return int(value)
    return value


@dataclass
class AgentData:
    """What verl's tools see of the episode. State that lasts from call to call goes in `extra_fields`."""

    messages: list[dict[str, Any]]
    tools_kwargs: Mapping[str, Any]
    extra_fields: dict[str, Any]
    request_id: str


class ToolResult(NamedTuple):
    text: str
    reward: Any = None  # as the tool gave it
    note: str | None = None  # for the user
    metrics: Any = None  # which only a verl loop of the user's reads


class ReportedError(Exception):
    """A failure in a tool's own words."""


class Tool:
    """A tool of any kind: its schema in OpenAI's form, and the coroutine that runs a call."""

    def __init__(
        self,
        schema: dict[str, Any],
        run: Callable[[dict[str, Any], AgentData], Awaitable[ToolResult]],
        instance: Any = None,
    ) -> None:
        self.schema = schema
        self.instance = instance  # of a `BaseTool`
        self.run = run
        self.name = str(schema["function"]["name"])
        try:
            self._validator = _validator_of(schema["function"].get("parameters", {}))
        except jsonschema.SchemaError as error:
            raise UserError(f"the parameters of the tool {self.name!r} are no JSON schema: {error.message}") from None

    def checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments as the tool should get them, or raise `PolicyError` with what is wrong."""
        properties = self._validator.schema.get("properties") or {}
        typed = {name: _as_typed(value, properties.get(name)) for name, value in arguments.items()}
        try:
            error = next(self._validator.iter_errors(typed), None)
        except (Unresolvable, re.error, regex.error):  # the schema cannot be applied, so the tool has to judge
            return typed
        if error:
            raise PolicyError(error.message)
        return typed


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Mark a function as a tool. Without a `schema`, that comes from its type hints and its Google-style docstring."""
    return tool_marker(name, schema, is_for_verl=False)


def function_as_tool(function: Callable[..., Any]) -> Tool:
    async def run(arguments: dict[str, Any], agent_data: AgentData) -> ToolResult:
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            raise PolicyError(f"bad arguments: {error}") from None
        returned = await call_in_own_thread(function, **arguments)
        if isinstance(returned, tuple) and not _has_reward(returned, getattr(function, VERLS_ATTRIBUTE, False)):
            return ToolResult(_text(returned), note=_TUPLE_NOTE)
        return result_of(returned)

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
                return result_of(await thread.call(instance.execute, identity, arguments, agent_data=agent_data))
            finally:
                await thread.call(instance.release, identity)

    async def run(arguments: dict[str, Any], agent_data: AgentData) -> ToolResult:
        """Do not wait for the release after a timeout, since it has to wait for an `execute` that blocks."""
        task = _in_background(call(arguments, agent_data))
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    return Tool(schema, run, instance)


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
            raise InfrastructureError(f"the MCP server {server_name!r} has ended") from None
        texts = list(map(_text_of_part, result.content))
        if result.structured_content is not None and not any(part.type == "text" for part in result.content):
            texts.append(_text(result.structured_content))
        text = "\n".join("[left out, since it is not text]" if text is None else text for text in texts)
        if result.is_error:
            raise ReportedError(text)
        note = f"the tool {listed.name} returns more than text, and the model gets only that"
        return ToolResult(text, note=note if None in texts else None)

    function = {"name": listed.name, "description": listed.description or "", "parameters": listed.input_schema}
    return Tool({"type": "function", "function": function}, run)


def _text_of_part(part: Any) -> str | None:
    if part.type == "resource_link":
        return f"{part.name}: {part.uri}"
    return getattr(part.resource if part.type == "resource" else part, "text", None)


def _in_background[T](work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _IN_BACKGROUND.add(task)
    task.add_done_callback(_IN_BACKGROUND.discard)
    return task


def _has_reward(returned: tuple[Any, ...], is_for_verl: bool) -> bool:
    """Say whether a function's tuple is verl's (reply, reward, metrics), and not data such as ("Oslo", 709000)."""
    if len(returned) not in (1, 2, 3):
        return False
    if isinstance(returned[0], ToolResponse):
        return True
    reward = returned[1] if len(returned) > 1 else None
    if not is_for_verl or not isinstance(reward, Real | None):
        return False
    if len(returned) == 3:
        return isinstance(returned[2], dict | None)
    return not (isinstance(reward, Integral) and abs(int(reward)) > 1)


def result_of(returned: Any) -> ToolResult:
    """Read a response, or a tuple of a response, its reward and its metrics."""
    response, reward, metrics = (*returned, None, None)[:3] if isinstance(returned, tuple) else (returned, None, None)
    if isinstance(response, ToolResponse):
        if response.image or response.video:
            raise ReportedError("the tool returned an image or a video, and the model reads text alone")
        response = response.text or ""
    return ToolResult(_text(response), reward, metrics=metrics)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


async def load_tools(keys: MultiTurnConfig, files: AgentFiles) -> dict[str, Tool]:
    tools: list[Tool] = []
    if keys.function_tool_path:
        module = files.module(_FUNCTIONS_KEY, keys.function_tool_path)
        marked = {id(value): value for value in vars(module).values() if _is_marked(value)}
        if not marked:
            raise UserError(f"{_FUNCTIONS_KEY}: {keys.function_tool_path} has no function with @function_tool")
        tools += map(function_as_tool, marked.values())
    if keys.tool_config_path:
        tools += await _configured_tools(keys.tool_config_path, files)
    counts = Counter(tool.name for tool in tools)
    refuse(f"{count} tools are named {name!r}" for name, count in counts.items() if count > 1)
    return {tool.name: tool for tool in tools}


def _is_marked(value: Any) -> bool:
    return SCHEMA_ATTRIBUTE in getattr(value, "__dict__", ())


async def _configured_tools(path: str, files: AgentFiles) -> list[Tool]:
    content = files.yaml(_CONFIG_KEY, path)
    learn_secrets(content)
    entries = content.get("tools") or [] if isinstance(content, dict) else None
    if not isinstance(entries, list) or not (entries or content.get("mcpServers")):
        raise UserError(f"{_CONFIG_KEY}: {path} should have a list under `tools`, or servers under `mcpServers`")
    tools = await _served_tools(content)
    for number, entry in enumerate(entries, 1):
        place = f"{path}, tool {number}"
        if isinstance(entry, dict) and isinstance(entry.get("mcp"), dict):  # as older releases of verl spell it
            servers = read_yaml(f"{place}: mcp_servers_config_path", str(entry["mcp"].get("mcp_servers_config_path")))
            selected = entry["mcp"].get("tool_selected_list")
            tools += [tool for tool in await _served_tools(servers) if not selected or tool.name in selected]
        elif isinstance(entry, dict) and isinstance(entry.get("class_name"), str):
            tools.append(_native_tool(place, files.target(place, entry["class_name"], Path(path).parent), entry))
        else:
            raise UserError(f"{place} should have a class_name, such as my_tools.Search or my_tools.py:Search")
    return tools


async def _served_tools(content: Any) -> list[Tool]:
    servers = content.get("mcpServers") or {} if isinstance(content, dict) else None
    learn_secrets(servers)
    if not isinstance(servers, dict):
        raise UserError("`mcpServers` should map each server's name to its `command` and `args`")
    return [tool for name, server in servers.items() for tool in await mcp_tools(name, server)]


def _native_tool(place: str, tool_class: Any, entry: dict[str, Any]) -> Tool:
    try:
        written = entry.get("tool_schema")
        schema = OpenAIFunctionToolSchema.model_validate(written) if written else None
        return instance_as_tool(tool_class(config=entry.get("config") or {}, tool_schema=schema))
    except Exception as error:
        raise UserError(f"{place}: {entry['class_name']} cannot be made: {type(error).__name__}: {error}") from None
