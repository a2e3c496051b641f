"""Load a run's agents before anything starts, and try the template, the parser and the tools' schemas together."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from megaflow.agents.files import AgentFiles
from megaflow.agents.loops import AgentLoops, AgentSetup
from megaflow.agents.tools.loop import tools_for
from megaflow.config.schema import Config
from megaflow.config.schema.agent import SINGLE_TURN, TOOL_LOOP
from megaflow.data.prompts import Prompt, Prompts
from megaflow.data.read.columns import Columns, as_turns
from megaflow.errors import UserError, refuse
from megaflow.forked import in_child
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import function_of
from megaflow.models.chat.template import TEMPLATE_KEY

_CHECK_DEADLINE_S = 600


@dataclass
class AgentFindings:
    files: AgentFiles
    rows_by_agent: Counter[str] = field(default_factory=Counter)
    tools: list[str] = field(default_factory=list)
    call_format: str | None = None
    first_prompt: str | None = None  # with the tools, if the row has any
    notes: list[str] = field(default_factory=list)


def agent_faults(config: Config) -> Iterator[str]:
    """Yield the faults that lie between keys."""
    keys = config.rollout
    if keys.agent.function and keys.agent.environment:
        yield "rollout.agent.function and rollout.agent.environment are both set; keep one"
    if keys.multi_turn.enable and not keys.has_agents:
        yield (
            "rollout.multi_turn.enable needs tools or an agent: set rollout.multi_turn.tool_config_path, "
            "rollout.multi_turn.function_tool_path, rollout.agent.function or rollout.agent.environment"
        )
    if keys.has_agents and config.data.apply_chat_template_kwargs.get("continue_final_message"):
        yield "an agent opens each turn, so data.apply_chat_template_kwargs.continue_final_message cannot be set"


def check_agents(setup: AgentSetup, data: Sequence[Prompts]) -> AgentFindings:
    """Return what the agents are, with their files read, or refuse them."""
    try:
        found = in_child(partial(_checked, setup, data), _CHECK_DEADLINE_S)
    except TimeoutError as error:
        raise UserError(f"loading the agents and their tools gave {error}") from None
    except EOFError:
        raise UserError("the process that loaded the agents and their tools ended; its output is above") from None
    if isinstance(found, UserError):
        raise found
    return found


def _checked(setup: AgentSetup, data: Sequence[Prompts]) -> AgentFindings | UserError:
    try:
        event_loop = asyncio.new_event_loop()
        loops = event_loop.run_until_complete(AgentLoops(setup).load())
        found = AgentFindings(setup.files, tools=list(loops.tools))
        tried: set[str] = set()
        for rows in data:
            if rows.truncated:
                raise UserError("an agent renders its own messages, so data.truncation cannot cut its prompt")
            for row in rows:
                try:
                    _check_row(setup, loops, row, found, tried)
                except UserError as error:
                    raise UserError(f"{row.origin}: {error}") from None
        refuse(_template_faults(loops, found))
        for name in found.rows_by_agent:
            found.notes += event_loop.run_until_complete(loops.checked(name))
    except UserError as error:
        return error
    if loops.tools and set(found.rows_by_agent) == {SINGLE_TURN}:
        found.notes.append(f"no row gets the tools, since none has the agent_name {TOOL_LOOP}")
    return found


def _template_faults(loops: AgentLoops, found: AgentFindings) -> Iterator[str]:
    if not loops.renderer.has_template and set(found.rows_by_agent) != {SINGLE_TURN}:
        yield f"an agent talks in messages, and the model has no chat template; name one with {TEMPLATE_KEY}"


def _check_row(setup: AgentSetup, loops: AgentLoops, row: Prompt, found: AgentFindings, tried: set[str]) -> None:
    name = loops.name_for(row.columns)
    found.rows_by_agent[name] += 1
    if len(row.tokens) >= setup.context:
        raise UserError(f"its {len(row.tokens)} tokens leave no room in rollout.max_model_len={setup.context}")
    if name == SINGLE_TURN:
        return
    conversation = Columns(row.columns, setup.config.data).conversation(as_turns(row.raw_prompt, "user"))
    configured = [tool.schema for tool in tools_for(row.extra_info, loops.tools).values()]
    tools = configured if name == TOOL_LOOP else list(conversation.tools) or configured
    if not tools:
        return
    found.call_format = loops.reader.call_format.name
    conversation = conversation._replace(tools=tools)
    prompt = loops.renderer.prompt(conversation).prompt
    length = len(loops.renderer.encoder.encode([prompt])[0])
    if length >= setup.context:
        raise UserError(
            f"with its tools the prompt has {length} tokens, which leave no room in a context of {setup.context}; "
            "raise data.max_prompt_length or rollout.max_model_len"
        )
    found.first_prompt = found.first_prompt or prompt
    first = function_of(tools[0])
    if first["name"] not in tried:
        tried.add(first["name"])
        loops.renderer.prompt(conversation.holding([*conversation.messages, *_made_up_round(first)]))


def _made_up_round(function: Any) -> list[Any]:
    """Return a call of a tool and its reply, which the template has to show."""
    names = (function.get("parameters") or {}).get("properties") or {}
    (call,) = probes.calling()["tool_calls"]
    call = call | {"function": {"name": function["name"], "arguments": dict.fromkeys(names, probes.ARGUMENT)}}
    return [{**probes.calling(), "tool_calls": [call]}, {**probes.TOOL_REPLY, "name": function["name"]}]
