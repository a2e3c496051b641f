"""Load a run's agents, choose the one for each row, and check them before any worker starts."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from megaflow.agents.chat import AgentModel
from megaflow.agents.environment import play
from megaflow.agents.files import AgentFiles
from megaflow.agents.replies import ReplyReader
from megaflow.agents.task import AgentTask
from megaflow.agents.threads import call_in_own_thread
from megaflow.agents.tools.kinds import Tool, load_tools
from megaflow.agents.tools.loop import run_tool_loop, tools_for
from megaflow.agents.verl.loops import REGISTERED
from megaflow.agents.verl.running import LoopResources, VerlLoop
from megaflow.agents.verl.services import ToolParser
from megaflow.config.schema import Config
from megaflow.config.schema.agent import SINGLE_TURN, TOOL_LOOP
from megaflow.config.secrets import learn_secrets
from megaflow.data.prompts import Prompt, Prompts
from megaflow.data.read.columns import Columns, as_turns
from megaflow.errors import UserError
from megaflow.forked import in_child
from megaflow.models.chat import probes
from megaflow.models.chat.conversation import function_of
from megaflow.models.chat.renderer import Renderer
from megaflow.models.chat.template import TEMPLATE_KEY
from megaflow.rewards.peers.modules import supply_peers_modules

type Agent = Callable[[AgentTask, AgentModel], Awaitable[Any]]

_LOOPS_KEY = "rollout.agent.agent_loop_config_path"
_OWN = "the agent"  # the name of the function or the environment, which takes every row

_CHECK_DEADLINE_S = 600


@dataclass
class AgentSetup:
    """All that a process needs in order to load the agents."""

    config: Config
    tokenizer: Any
    stop_tokens: tuple[int, ...]
    vocab: int
    context: int
    files: AgentFiles


class AgentLoops:
    """A run's agents by name. Call `load` in a process of its own: it runs users' code and replaces verl's modules."""

    def __init__(self, setup: AgentSetup) -> None:
        config = setup.config
        self.renderer = Renderer(setup.tokenizer, config.data.apply_chat_template_kwargs, setup.stop_tokens)
        self.reader = ReplyReader(self.renderer, setup.stop_tokens, config.rollout.multi_turn.format)
        self.tools: dict[str, Tool] = {}
        self._setup = setup
        self._keys = config.rollout
        self._agents: dict[str, Agent | None] = {SINGLE_TURN: None}

    async def load(self) -> "AgentLoops":
        keys = self._keys
        files = self._setup.files
        supply_peers_modules()
        self.tools = await load_tools(keys.multi_turn, files)
        if self.tools:
            self._agents[TOOL_LOOP] = partial(run_tool_loop, keys.multi_turn, self.tools)
        self._load_verls_loops()
        if keys.agent.function:
            self._agents[_OWN] = _function_agent(files.target("rollout.agent.function", keys.agent.function))
        elif keys.agent.environment:
            make = files.target("rollout.agent.environment", keys.agent.environment)
            if inspect.isclass(make) and not (hasattr(make, "reset") and hasattr(make, "step")):
                raise UserError(f"rollout.agent.environment={keys.agent.environment} should have `reset` and `step`")
            self._agents[_OWN] = partial(play, make, self.renderer, keys.multi_turn.max_user_turns)
        return self

    def name_for(self, columns: Mapping[str, Any]) -> str:
        """Return the name of the agent that takes a row."""
        if _OWN in self._agents:
            return _OWN
        written = columns.get("agent_name")
        name = (written.strip() if isinstance(written, str) else None) or self._keys.default_agent_loop
        if name == TOOL_LOOP and name not in self._agents:
            raise UserError(
                f"{name} needs rollout.multi_turn.tool_config_path or rollout.multi_turn.function_tool_path"
            )
        if name not in self._agents:
            raise UserError(f"there is no agent loop {name!r:.60}, only {', '.join(self._agents)}; see {_LOOPS_KEY}")
        return name

    def agent_for(self, columns: Mapping[str, Any]) -> Agent | None:
        """Return a row's agent, or None if it gets a single reply to its prompt."""
        return self._agents[self.name_for(columns)]

    async def checked(self, name: str) -> list[str]:
        """Refuse an agent that cannot work, and return notes on it."""
        agent = self._agents[name]
        return await agent.checked() if isinstance(agent, VerlLoop) else []

    def _load_verls_loops(self) -> None:
        path = self._keys.agent.agent_loop_config_path
        files = self._setup.files
        if not path:
            return
        listed: dict[str, tuple[Any, dict[str, Any]]] = {}
        if path.lower().endswith(".py"):
            files.module(_LOOPS_KEY, path)
        else:
            entries = files.yaml(_LOOPS_KEY, path)
            learn_secrets(entries)
            if not isinstance(entries, list) or not all(map(_is_loop_entry, entries)):
                raise UserError(f"{_LOOPS_KEY}: {path} should be a list, each entry with a `name` and a `_target_`")
            for entry in entries:
                options = {name: value for name, value in entry.items() if name != "_target_"}
                listed[entry["name"]] = files.target(path, entry["_target_"], Path(path).parent), options
        config = self._setup.config
        if config.rollout.multi_turn.format in ToolParser.registered:  # it names the loops' parser, and none of ours
            self.reader = ReplyReader(self.renderer, self._setup.stop_tokens, None)
        resources = LoopResources(config, self.renderer, self.reader, self._setup.vocab, self.tools)
        registered: dict[str, tuple[Any, dict[str, Any]]] = {name: (loop, {}) for name, loop in REGISTERED.items()}
        for name, (loop_class, options) in (registered | listed).items():
            self._agents[name] = VerlLoop(loop_class, options, resources)


def _is_loop_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("name"), str) and isinstance(entry.get("_target_"), str)


def _function_agent(function: Callable[..., Any]) -> Agent:
    try:
        inspect.signature(function).bind("task", "model")
    except TypeError as error:
        raise UserError(f"rollout.agent.function should take the two arguments (task, model): {error}") from None
    return partial(call_in_own_thread, function)


@dataclass
class AgentFindings:
    """What the check has learned about the agents, for `megaflow plan` to show."""

    files: AgentFiles
    rows_by_agent: Counter[str] = field(default_factory=Counter)
    tools: list[str] = field(default_factory=list)
    call_format: str | None = None
    first_prompt: str | None = None  # with the tools, if the row has any
    notes: list[str] = field(default_factory=list)


def agent_faults(config: Config) -> Iterator[str]:
    """Yield each combination of the config's agent keys that cannot work."""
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
    """Load the agents in a child process, and try the template, the parser and the tools' schemas on every row."""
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
        if not loops.renderer.has_template and set(found.rows_by_agent) != {SINGLE_TURN}:
            raise UserError(
                f"an agent talks in messages, and the model has no chat template; name one with {TEMPLATE_KEY}"
            )
        for name in found.rows_by_agent:
            found.notes += event_loop.run_until_complete(loops.checked(name))
    except UserError as error:
        return error
    if loops.tools and set(found.rows_by_agent) == {SINGLE_TURN}:
        found.notes.append(f"no row gets the tools, since none has the agent_name {TOOL_LOOP}")
    return found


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
