"""Load a run's agents, and choose the one for each row."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megaflow.agents.environment import play
from megaflow.agents.files import AgentFiles
from megaflow.agents.model import AgentModel
from megaflow.agents.replies import ReplyReader
from megaflow.agents.task import AgentTask
from megaflow.agents.threads import OwnThread
from megaflow.agents.tools.kinds import Tool
from megaflow.agents.tools.load import load_tools
from megaflow.agents.tools.loop import run_tool_loop
from megaflow.agents.verl.loops import REGISTERED
from megaflow.agents.verl.parser import ToolParser
from megaflow.agents.verl.running import LoopResources, VerlLoop
from megaflow.config.schema import Config
from megaflow.config.schema.agent import SINGLE_TURN, TOOL_LOOP
from megaflow.config.secrets import learn_secrets
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer
from megaflow.rewards.peers.modules import supply_peers_modules

type Agent = Callable[[AgentTask, AgentModel], Awaitable[Any]]

_LOOPS_KEY = "rollout.agent.agent_loop_config_path"
_OWN = "the agent"  # the name of the function or the environment, which takes every row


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
    """Make one with `load`, in a process of its own: it runs users' code, and puts modules in verl's place."""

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

    async def agent(task: AgentTask, model: AgentModel) -> Any:
        with OwnThread() as thread:
            return await thread.call(function, task, model)

    return agent
