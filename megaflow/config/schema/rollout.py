"""The keys under `rollout`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.agent import SINGLE_TURN, TOOL_LOOP, AgentConfig, MultiTurnConfig
from megaflow.config.schema.key import count, key
from megaflow.config.schema.trainer import ProfilerConfig

_MOST_SAMPLES = 1 << 16
_MOST_REPLICAS_PER_GPU = 16
RECOMPUTE = "recompute"
KEEP_CACHE = "keep_cache"
RESTART = "restart"


@dataclass(frozen=True)
class ValidationSampling:
    n: int = count(1, "Validation responses for each prompt", most=_MOST_SAMPLES)
    temperature: float = key(0.0, "Validation temperature. 0 is greedy", least=0)
    top_p: float = key(1.0, "Validation top-p", above=0, most=1)
    top_k: int = key(-1, "Validation top-k. -1 turns it off", least=-1)


@dataclass(frozen=True)
class SyncConfig:
    backend: str = key(
        "auto",
        "Whether the [weight sync](placement.md#the-weight-sync) sends each rank its slices, or whole tensors",
        among=("auto", "direct", "full"),
    )
    update_weights_bucket_megabytes: float = key(
        512.0, "Bucket size of the sync, in MiB. In a direct sync, a rank holds at most two", above=0
    )


@dataclass(frozen=True)
class RolloutConfig:
    n: int = count(1, "Responses sampled for each prompt", most=_MOST_SAMPLES)
    temperature: float = key(
        1.0,
        "Sampling temperature, whatever the model's default. Training needs at least 0.01; in `generate`, 0 is greedy",
        least=0,
    )
    top_p: float = key(1.0, "Top-p of the sampling", above=0, most=1)
    top_k: int = key(-1, "Top-k of the sampling. -1 turns it off", least=-1)
    deterministic: bool = key(
        False, "Make a response depend only on the weights, seed, step, row and index in its group"
    )
    tensor_model_parallel_size: int = count(
        1, "Tensor parallel size. A replica has this times `data_parallel_size` devices"
    )
    data_parallel_size: int = count(1, "[DP attention](placement.md#dp-attention) groups in a replica of an MoE model")
    expert_parallel_size: int = count(1, "Expert parallel size. It must divide a replica's devices")
    replicas_per_gpu: int | None = count(
        None,
        "[Replicas](placement.md#several-replicas-on-a-gpu) on each GPU or CPU rank",
        most=_MOST_REPLICAS_PER_GPU,
        unset="more than 1 only where one scheduler would leave a GPU waiting",
    )
    gpu_memory_utilization: float = key(
        0.5,
        "Share of a GPU for all its replicas' weights and caches. On a CPU rank the caches take up to 2 GB, or two "
        "whole sequences each",
        above=0,
        below=1,
    )
    max_num_seqs: int = count(1024, "Maximum concurrent requests in a replica")
    free_cache_engine: bool | None = key(
        None, "Free SGLang's cache and weights while another role works", unset="true on a shared GPU"
    )
    at_sync: str = key(
        RECOMPUTE,
        "What happens to [responses in flight](asynchrony.md#responses-in-flight) at a weight sync",
        among=(RECOMPUTE, KEEP_CACHE, RESTART),
    )
    enable_rollout_routing_replay: bool | None = key(
        None,
        "Have SGLang return each token's experts. It must agree with `actor.router_replay.mode`",
        unset="true under `R3`",
    )
    log_prob_max_token_len_per_gpu: int | None = count(None, "Tokens in a micro-batch for old log-probs, on each rank")
    max_model_len: int | None = count(
        None,
        "Token limit of an [agent's call](agents.md#limits) or a [Cluster's prompt](python.md#the-sampler), with its "
        "reply",
        unset="`data.max_prompt_length` and `data.max_response_length` together, within the model's context",
    )
    agent: AgentConfig = AgentConfig()
    multi_turn: MultiTurnConfig = MultiTurnConfig()
    val_kwargs: ValidationSampling = ValidationSampling()
    checkpoint_engine: SyncConfig = SyncConfig()
    engine_kwargs: dict[str, Any] = key(
        {"sglang": {}}, "Further SGLang arguments, as `rollout.engine_kwargs.sglang.NAME=VALUE`"
    )
    profiler: ProfilerConfig = ProfilerConfig()

    @property
    def replica_size(self) -> int:
        return self.tensor_model_parallel_size * self.data_parallel_size

    @property
    def replicas_per_device(self) -> int:
        """Return `replicas_per_gpu`, which is 1 until a plan has chosen."""
        return self.replicas_per_gpu or 1

    def replicas_on(self, devices: int) -> int:
        """Return the number of replicas on a pool of so many devices."""
        return devices // self.replica_size * self.replicas_per_device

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
