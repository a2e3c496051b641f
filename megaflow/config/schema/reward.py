"""The keys of rewards, and of the judge that they may call."""

from dataclasses import dataclass, field, fields
from typing import Any

from megaflow.config.schema.key import count, key
from megaflow.config.schema.rollout import RolloutConfig

JUDGE_ROLE = "judge"
GIVEN_FUNCTION = "<python>"  # the path of a function that a program has passed to `megaflow.train`


@dataclass(frozen=True)
class JudgeConfig:
    model_path: str | None = key(None, "Language model served to the reward function as a [judge](judge.md)")
    max_model_len: int = count(8192, "Token limit of a request with its reply, within the model's context")
    tensor_model_parallel_size: int = count(1, "Tensor parallel size of a replica. Replicas fill the judge's pool")
    data_parallel_size: int = count(1, "DP attention groups in a replica of an MoE model")
    expert_parallel_size: int = count(1, "Expert parallel size of a replica")
    gpu_memory_utilization: float = key(0.5, "Share of a GPU for the judge's weights and cache", above=0, below=1)
    max_num_seqs: int = count(1024, "Maximum concurrent requests in a replica")
    deterministic: bool = key(False, "Make a reply depend only on the request and `trainer.seed`")
    free_cache_engine: bool | None = key(
        None, "Free the cache and move the weights to the host while another role works", unset="true on a shared GPU"
    )
    engine_kwargs: dict[str, Any] = key(
        {"sglang": {}}, "Further SGLang arguments, as `judge.engine_kwargs.sglang.NAME=VALUE`"
    )

    def as_rollout(self) -> RolloutConfig:
        """Return the same settings as the keys of a rollout, which is served in the same way."""
        return RolloutConfig(**{each.name: getattr(self, each.name) for each in fields(self)[1:]})


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = key(None, "Python file of your [reward function](rewards.md#your-own-function)")
    name: str = key("compute_score", "Name of the function in that file")
    reward_kwargs: dict[str, Any] = key({}, "Further keyword arguments for the function")


@dataclass(frozen=True)
class ManagerModuleConfig:
    path: str | None = key(None, "Python file of your [reward manager](rewards.md#reward-managers)")


@dataclass(frozen=True)
class RewardManagerConfig:
    name: str | None = key(
        None,
        "Reward manager: `naive`, `dapo`, `batch`, or a class in `module.path`",
        unset="`naive`, or the file's only manager",
    )
    module: ManagerModuleConfig = ManagerModuleConfig()
    source: str | None = key(
        None,
        "Where the manager comes from, as in verl. `importlib` needs `module.path`",
        among=("register", "importlib"),
        unset="by `module.path`",
    )


@dataclass(frozen=True)
class RewardConfig:
    scorer: str | None = key(
        None, "[Built-in scorer](rewards.md#built-in-scorers) for all rows", unset="by data source"
    )
    custom_reward_function: RewardFunctionConfig = field(default_factory=RewardFunctionConfig)
    truncated_score: float | None = key(
        None,
        "Score of a response that hit the length limit. Its `acc` is 0. A score of 0 is "
        "[lowered](failures.md#a-score-of-your-own) to the batch's lowest",
        unset="scored as usual",
    )
    reward_manager: RewardManagerConfig = RewardManagerConfig()
    reward_kwargs: dict[str, Any] = key(
        {}, "Arguments for your manager, or else for the [overlong penalty](rewards.md#the-overlong-penalty)"
    )
    num_workers: int | None = count(
        None, "Ray workers that score responses", most=1024, unset="as many as there is work for, up to the CPUs or 32"
    )
    max_concurrent: int = count(64, "Maximum concurrent calls of an `async` function in a worker")
    timeout_s: float | None = key(
        None,
        "Seconds after which a call is [killed](failures.md)",
        above=0,
        unset="60, or 600 with a judge, or 1800 for a whole batch",
    )
    max_timeout_share: float = key(0.5, "Stop the run if a larger share of a batch's calls time out", least=0, most=1)
    max_error_share: float = key(0.1, "Stop the run if a larger share of a batch's calls raise", least=0, most=1)
    failure_score: float | None = key(
        None, "Score of a response whose scoring [failed](failures.md)", unset="just under the lowest of its batch"
    )
