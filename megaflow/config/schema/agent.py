"""The keys under `rollout.agent` and `rollout.multi_turn`."""

from dataclasses import dataclass

from megaflow.config.schema.key import count, key

# verl's names for its two built-in loops.
SINGLE_TURN = "single_turn_agent"
TOOL_LOOP = "tool_agent"


@dataclass(frozen=True)
class AgentConfig:
    function: str | None = key(None, "The [agent](agents.md#an-agent-function) for every row, as `FILE.py:NAME`")
    environment: str | None = key(None, "The [environment](agents.md#environments) for every row, as `FILE.py:CLASS`")
    default_agent_loop: str | None = key(
        None,
        "The loop for rows without an `agent_name`",
        unset="`tool_agent` if there are tools, and else `single_turn_agent`",
    )
    agent_loop_config_path: str | None = key(None, "YAML or Python file of [verl agent loops](verl.md#agent-loops)")
    keep_reasoning: bool = key(
        False,
        "Continue from a turn's exact tokens, even if the chat template [would rewrite it](agents.md#what-is-trained)",
    )
    max_turn_tokens: int | None = count(None, "Token limit of one turn", unset="what the episode has left")
    timeout_s: float = key(3600.0, "Time limit of one episode, in seconds", above=0)
    max_failure_share: float = key(
        0.1, "Stop the run if a larger share of a batch's episodes [fail](failures.md)", least=0, most=1
    )
    num_workers: int | None = count(None, "Ray workers that run agents", most=1024, unset="one for 4 CPUs, up to 8")
    max_concurrent: int = count(8192, "Maximum concurrent episodes, over all workers")
    interface: str | None = key(None, "Network interface of the [endpoint](agents.md#harnesses)", unset="loopback")


@dataclass(frozen=True)
class MultiTurnConfig:
    enable: bool | None = key(
        None,
        "If false, the tool loop runs only for rows whose `agent_name` asks for it",
        unset="whether there are tools",
    )
    tool_config_path: str | None = key(None, "YAML or JSON file of [tool classes and MCP servers](agents.md#tools)")
    function_tool_path: str | None = key(None, "Python file whose `@function_tool` functions become tools")
    format: str | None = key(
        None,
        "Tool call format, such as `hermes`. It must match [the template's](agents.md#how-calls-are-read)",
        unset="found from the chat template",
    )
    max_assistant_turns: int | None = count(None, "Maximum model calls in an episode", unset="no limit")
    max_user_turns: int | None = count(None, "Maximum rounds of tool replies or observations", unset="no limit")
    max_parallel_calls: int | None = count(None, "Maximum tool calls run in a turn. The rest get an error", unset="all")
    max_tool_response_length: int | None = count(
        None, "Length limit of a tool's reply, in **characters**", unset="no limit"
    )
    tool_response_truncate_side: str = key(
        "middle", "The part of an overlong reply that is removed", among=("left", "right", "middle")
    )
    tool_timeout_s: float = key(300.0, "Time limit of a tool call, in seconds. A slower one gets an error", above=0)
    max_tool_failure_share: float = key(
        0.5, "Stop the run if a larger share of one tool's calls [fail](failures.md#tools)", least=0, most=1
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.tool_config_path or self.function_tool_path)
