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
    n: int = count(1, "Validation samples this many responses to each prompt", most=_MOST_SAMPLES)
    temperature: float = key(0.0, "Validation samples at this temperature. At 0 it takes the likeliest token", least=0)
    top_p: float = key(
        1.0, "Validation samples among the likeliest tokens that have this much probability together", above=0, most=1
    )
    top_k: int = key(
        -1, "Validation samples among this many of the likeliest tokens. At -1 it samples among all", least=-1
    )


@dataclass(frozen=True)
class SyncConfig:
    backend: str = key(
        "auto",
        "This says whether the [weight sync](placement.md#the-weight-sync) sends each rank its own slices, or whole "
        "tensors",
        among=("auto", "direct", "full"),
    )
    update_weights_bucket_megabytes: float = key(
        512.0, "The sync moves weights in buckets of this many MiB. In a direct sync, a rank holds at most two", above=0
    )


@dataclass(frozen=True)
class RolloutConfig:
    n: int = count(
        1,
        "This many responses are sampled for each prompt, and they form its group",
        most=_MOST_SAMPLES,
        read_by=["generate"],
    )
    temperature: float = key(
        1.0,
        "Responses are sampled at this temperature, whatever the model's own default. Training needs at least 0.01, "
        "and in `generate` 0 takes the likeliest token",
        least=0,
        read_by=["generate"],
    )
    top_p: float = key(
        1.0,
        "Each token is sampled among the likeliest ones that have this much probability together",
        above=0,
        most=1,
        read_by=["generate"],
    )
    top_k: int = key(
        -1,
        "Each token is sampled among this many of the likeliest. At -1 it is sampled among all",
        least=-1,
        read_by=["generate"],
    )
    deterministic: bool = key(
        False,
        "A response then depends only on the weights, the seed, the step, the row and its index in the group",
        read_by=["generate"],
    )
    tensor_model_parallel_size: int = count(
        1,
        "Each layer of a replica is divided over this many devices. A replica has this many times `data_parallel_size`",
        read_by=["generate"],
    )
    data_parallel_size: int = count(
        1,
        "A replica of a model with experts has this many groups of [DP attention](placement.md#dp-attention)",
        read_by=["generate"],
    )
    expert_parallel_size: int = count(
        1,
        "A replica's experts are dealt into this many parts. It has to divide the replica's devices",
        read_by=["generate"],
    )
    gpu_memory_utilization: float = key(
        0.5,
        "SGLang may take this share of a GPU for its weights and cache. On a CPU its cache takes up to 2 GB, or two "
        "whole sequences",
        above=0,
        below=1,
        read_by=["generate"],
    )
    max_num_seqs: int = count(1024, "A replica runs at most this many requests at once", read_by=["generate"])
    free_cache_engine: bool | None = key(
        None, "SGLang releases its cache and weights while another role works", unset="true on a shared GPU"
    )
    at_sync: str = key(
        RECOMPUTE,
        "This says what becomes of [responses that a weight sync interrupts](asynchrony.md#responses-in-flight)",
        among=(RECOMPUTE, KEEP_CACHE, RESTART),
    )
    enable_rollout_routing_replay: bool | None = key(
        None,
        "SGLang returns the experts that each token went to. It has to agree with `actor.router_replay.mode`",
        unset="true under `R3`",
    )
    log_prob_max_token_len_per_gpu: int | None = count(
        None, "In the actor's pass for old log-probs, a micro-batch has at most this many tokens on each rank"
    )
    max_model_len: int | None = count(
        None,
        "An [agent's](agents.md#limits) call may have this many tokens, with its reply",
        unset="`data.max_prompt_length` and `data.max_response_length` together, within the model's context",
        read_by=["generate"],
    )
    agent: AgentConfig = AgentConfig()
    multi_turn: MultiTurnConfig = MultiTurnConfig()
    val_kwargs: ValidationSampling = ValidationSampling()
    checkpoint_engine: SyncConfig = SyncConfig()
    engine_kwargs: dict[str, Any] = key(
        {"sglang": {}},
        "SGLang gets these further arguments, as `rollout.engine_kwargs.sglang.NAME=VALUE`",
        read_by=["generate"],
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
