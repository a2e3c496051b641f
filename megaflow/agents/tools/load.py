"""Make the tools that the config's two files describe."""

from collections import Counter
from pathlib import Path
from typing import Any

from megaflow.agents.files import AgentFiles, read_yaml
from megaflow.agents.tools.kinds import Tool, function_as_tool, instance_as_tool, mcp_tools
from megaflow.agents.tools.verl import SCHEMA_ATTRIBUTE, OpenAIFunctionToolSchema
from megaflow.config.schema.agent import MultiTurnConfig
from megaflow.config.secrets import learn_secrets
from megaflow.errors import UserError, refuse

_CONFIG_KEY = "rollout.multi_turn.tool_config_path"
_FUNCTIONS_KEY = "rollout.multi_turn.function_tool_path"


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
        tool = instance_as_tool(tool_class(config=entry.get("config") or {}, tool_schema=schema))
    except Exception as error:
        raise UserError(f"{place}: {entry['class_name']} cannot be made: {type(error).__name__}: {error}") from None
    return tool
