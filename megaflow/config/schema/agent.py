"""The keys under `rollout.agent` and `rollout.multi_turn`."""

from dataclasses import dataclass
from functools import partial

from megaflow.config.schema.key import count as any_count
from megaflow.config.schema.key import key as any_key

# verl's names for its two built-in loops.
SINGLE_TURN = "single_turn_agent"
TOOL_LOOP = "tool_agent"

key = partial(any_key, read_by=["generate"])
count = partial(any_count, read_by=["generate"])


@dataclass(frozen=True)
class AgentConfig:
    function: str | None = key(
        None, "This [agent](agents.md#an-agent-function) plays every row. Give it as `FILE.py:NAME`"
    )
    environment: str | None = key(
        None, "Every row is played in this [environment](agents.md#environments). Give it as `FILE.py:CLASS`"
    )
    default_agent_loop: str | None = key(
        None,
        "This loop plays each row that has no `agent_name`",
        unset="`tool_agent` if there are tools, and else `single_turn_agent`",
    )
    agent_loop_config_path: str | None = key(
        None, "This YAML or Python file defines further [loops in verl's form](verl.md#agent-loops)"
    )
    keep_reasoning: bool = key(
        False,
        "An episode goes on from a turn's exact tokens, even where the chat template [would rewrite that "
        "turn](agents.md#what-is-trained)",
    )
    max_turn_tokens: int | None = count(
        None, "One turn is cut off at this many tokens", unset="what the episode has left"
    )
    timeout_s: float = key(3600.0, "An episode fails if it takes more seconds than this", above=0)
    max_failure_share: float = key(
        0.1, "The run stops if more than this share of a batch's episodes [fail](failures.md)", least=0, most=1
    )
    num_workers: int | None = count(
        None, "This many Ray workers run the agents", most=1024, unset="one for 4 CPUs, up to 8"
    )
    max_concurrent: int = count(8192, "At most this many episodes run at once, over all workers")
    interface: str | None = key(
        None, "The [endpoint](agents.md#harnesses) listens on this network interface", unset="loopback"
    )


@dataclass(frozen=True)
class MultiTurnConfig:
    enable: bool | None = key(
        None,
        "If this is false, only rows whose `agent_name` asks for the tool loop get it",
        unset="whether there are tools",
    )
    tool_config_path: str | None = key(
        None, "This YAML or JSON file lists [tool classes and MCP servers](agents.md#tools)"
    )
    function_tool_path: str | None = key(None, "The functions with `@function_tool` in this Python file become tools")
    format: str | None = key(
        None,
        "The format of tool calls, such as `hermes`. It has to be [the template's](agents.md#how-calls-are-read)",
        unset="found from the chat template",
    )
    max_assistant_turns: int | None = count(
        None, "An episode calls the model at most this many times", unset="no limit"
    )
    max_user_turns: int | None = count(
        None, "An episode has at most this many rounds of tools' replies or observations", unset="no limit"
    )
    max_parallel_calls: int | None = count(
        None, "This many of a turn's calls are run, and further ones get an error as their reply", unset="all"
    )
    max_tool_response_length: int | None = count(
        None, "A tool's reply is cut to this many **characters**", unset="no limit"
    )
    tool_response_truncate_side: str = key(
        "middle", "This part of a reply that is too long is cut away", among=("left", "right", "middle")
    )
    tool_timeout_s: float = key(300.0, "A call that takes more seconds than this gets an error as its reply", above=0)
    max_tool_failure_share: float = key(
        0.5, "The run stops if more than this share of one tool's calls [fail](failures.md#tools)", least=0, most=1
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.tool_config_path or self.function_tool_path)
