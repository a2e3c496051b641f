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
    function: str | None = key(None, "An [agent](agents.md#an-agent-function) for every row, as `FILE.py:NAME`")
    environment: str | None = key(None, "An [environment](agents.md#environments) for every row, as `FILE.py:CLASS`")
    default_agent_loop: str | None = key(
        None,
        "The loop of a row with no `agent_name`",
        unset="`tool_agent` if there are tools, and else `single_turn_agent`",
    )
    agent_loop_config_path: str | None = key(None, "A YAML or Python file of [verl's loops](agents.md#verls-loops)")
    keep_reasoning: bool = key(
        False, "Go on from a turn's exact tokens even where the template [would rewrite it](agents.md#what-is-trained)"
    )
    max_turn_tokens: int | None = count(
        None, "The most tokens to sample in one turn", unset="what the episode has left"
    )
    timeout_s: float = key(3600.0, "An episode that takes longer has failed", above=0)
    max_failure_share: float = key(0.1, "More failed episodes in a batch than this share stop the run", least=0, most=1)
    num_workers: int | None = count(None, "Ray workers that run agents", most=1024, unset="one for 4 CPUs, up to 8")
    max_concurrent: int = count(8192, "Episodes that run at once, over all workers")
    interface: str | None = key(None, "The network interface of the [endpoint](agents.md#harnesses)", unset="loopback")


@dataclass(frozen=True)
class MultiTurnConfig:
    enable: bool | None = key(
        None, "If false, only rows whose `agent_name` asks for the tool loop get it", unset="whether there are tools"
    )
    tool_config_path: str | None = key(None, "A YAML or JSON file of [tool classes and MCP servers](agents.md#tools)")
    function_tool_path: str | None = key(None, "A Python file of functions with `@function_tool`")
    format: str | None = key(None, "SGLang's parser of calls, such as `hermes`", unset="found from the chat template")
    max_assistant_turns: int | None = count(None, "Calls of the model in an episode", unset="no limit")
    max_user_turns: int | None = count(None, "Rounds of tools' replies, or observations", unset="no limit")
    max_parallel_calls: int = count(1, "Calls that are run of one turn; further ones get an error")
    max_tool_response_length: int = count(256, "The most **characters** that are kept of a tool's reply")
    tool_response_truncate_side: str = key("middle", "The part that is cut", among=("left", "right", "middle"))
    tool_timeout_s: float = key(300.0, "A call that takes longer gets an error", above=0)

    @property
    def has_tools(self) -> bool:
        return bool(self.tool_config_path or self.function_tool_path)
