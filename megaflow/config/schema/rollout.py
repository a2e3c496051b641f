"""The keys under `rollout`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.agent import SINGLE_TURN, TOOL_LOOP, AgentConfig, MultiTurnConfig
from megaflow.config.schema.key import count, key
from megaflow.config.schema.profiler import ProfilerConfig

_MOST_SAMPLES = 1 << 16
RECOMPUTE = "recompute"
KEEP_CACHE = "keep_cache"
RESTART = "restart"


@dataclass(frozen=True)
class ValidationSampling:
    n: int = count(1, "Responses a validation prompt", most=_MOST_SAMPLES)
    temperature: float = key(0.0, "0 is greedy", least=0)
    top_p: float = key(1.0, "For validation", above=0, most=1)
    top_k: int = key(-1, "For validation", least=-1)


@dataclass(frozen=True)
class SyncConfig:
    backend: str = key("auto", "The [weight sync](placement.md#the-weight-sync)", among=("auto", "direct", "full"))
    update_weights_bucket_megabytes: float = key(512.0, "A rank needs at most two buckets for a direct sync", above=0)


@dataclass(frozen=True)
class RolloutConfig:
    n: int = count(1, "Responses a prompt", most=_MOST_SAMPLES, read_by=["generate"])
    temperature: float = key(
        1.0,
        "At least 0.01 in training; in `generate`, 0 is greedy. The model's own defaults are never used",
        least=0,
        read_by=["generate"],
    )
    top_p: float = key(
        1.0, "Sample among the likeliest tokens with this much probability", above=0, most=1, read_by=["generate"]
    )
    top_k: int = key(-1, "Sample among this many tokens; -1 is all", least=-1, read_by=["generate"])
    deterministic: bool = key(
        False, "A sample depends only on the weights, seed, step, row and sample index", read_by=["generate"]
    )
    tensor_model_parallel_size: int = count(1, "A replica has TP x DP devices", read_by=["generate"])
    data_parallel_size: int = count(
        1, "Groups of [DP attention](placement.md#dp-attention) in a replica with experts", read_by=["generate"]
    )
    expert_parallel_size: int = count(1, "EP inside a replica; it divides TP x DP", read_by=["generate"])
    gpu_memory_utilization: float = key(
        0.5,
        "SGLang's share of a GPU. On a CPU its cache takes up to 2 GB, or two whole sequences",
        above=0,
        below=1,
        read_by=["generate"],
    )
    max_num_seqs: int = count(1024, "Requests that a replica runs at once", read_by=["generate"])
    free_cache_engine: bool | None = key(
        None, "Release SGLang's cache and weights while another role works", unset="on a shared GPU"
    )
    at_sync: str = key(
        RECOMPUTE,
        "What becomes of [responses that a weight sync interrupts](asynchrony.md#responses-in-flight)",
        among=(RECOMPUTE, KEEP_CACHE, RESTART),
    )
    enable_rollout_routing_replay: bool | None = key(
        None, "SGLang returns each token's experts. It has to agree with `actor.router_replay.mode`", unset="under `R3`"
    )
    log_prob_max_token_len_per_gpu: int = count(16384, "Tokens a micro-batch in the actor's pass for old log-probs")
    max_model_len: int | None = count(
        None,
        "The longest context of an [agent's](agents.md#limits) call, its reply included",
        unset="`data.max_prompt_length` and `data.max_response_length` together, within the model's context",
        read_by=["generate"],
    )
    agent: AgentConfig = AgentConfig()
    multi_turn: MultiTurnConfig = MultiTurnConfig()
    val_kwargs: ValidationSampling = ValidationSampling()
    checkpoint_engine: SyncConfig = SyncConfig()
    engine_kwargs: dict[str, Any] = key(
        {"sglang": {}}, "Other SGLang arguments, as `rollout.engine_kwargs.sglang.NAME=VALUE`", read_by=["generate"]
    )
    profiler: ProfilerConfig = ProfilerConfig()

    @property
    def replica_size(self) -> int:
        return self.tensor_model_parallel_size * self.data_parallel_size

    @property
    def default_agent_loop(self) -> str:
        uses_tools = self.multi_turn.has_tools and self.multi_turn.enable is not False
        return self.agent.default_agent_loop or (TOOL_LOOP if uses_tools else SINGLE_TURN)

    @property
    def has_agents(self) -> bool:
        """Say whether rows are played as episodes, rather than each getting one response."""
        agent = self.agent
        has_code = agent.function or agent.environment or agent.agent_loop_config_path or self.multi_turn.has_tools
        return bool(has_code) or self.default_agent_loop != SINGLE_TURN
