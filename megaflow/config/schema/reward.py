"""The keys that say how rules score a response."""

from dataclasses import dataclass, field
from typing import Any

from megaflow.config.schema.key import count, key


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = key(
        None, "This Python file has your [reward function](rewards.md#your-own-function)", read_by=["eval"]
    )
    name: str = key("compute_score", "This is the name of the function in that file", read_by=["eval"])
    reward_kwargs: dict[str, Any] = key({}, "The function gets these further keyword arguments", read_by=["eval"])


@dataclass(frozen=True)
class ManagerModuleConfig:
    path: str | None = key(
        None, "This Python file has your [reward manager's](rewards.md#reward-managers) class", read_by=["eval"]
    )


@dataclass(frozen=True)
class RewardManagerConfig:
    name: str | None = key(
        None,
        "This manager calls the reward. It is `naive`, `dapo`, `batch`, or a class in `module.path`",
        unset="`naive`, or the file's only manager",
        read_by=["eval"],
    )
    module: ManagerModuleConfig = ManagerModuleConfig()
    source: str | None = key(
        None,
        "In verl this says where the manager comes from. If you set it, `importlib` has to go with `module.path`",
        among=("register", "importlib"),
        unset="by `module.path`",
        read_by=["eval"],
    )


@dataclass(frozen=True)
class RewardConfig:
    scorer: str | None = key(
        None,
        "This [built-in scorer](rewards.md#built-in-scorers) scores all rows",
        unset="by data source",
        read_by=["eval"],
    )
    custom_reward_function: RewardFunctionConfig = field(default_factory=RewardFunctionConfig)
    truncated_score: float | None = key(
        None,
        "A response that the length limit cut off gets this score, and an `acc` of 0. "
        "A score of 0 is [lowered](failures.md#a-score-of-your-own) to the batch's lowest",
        unset="scored as usual",
    )
    reward_manager: RewardManagerConfig = RewardManagerConfig()
    reward_kwargs: dict[str, Any] = key(
        {},
        "Your manager gets these arguments. Without one, they set the [overlong "
        "penalty](rewards.md#the-overlong-penalty)",
        read_by=["eval"],
    )
    num_workers: int | None = count(
        None,
        "This many Ray workers score the responses",
        most=1024,
        unset="as many as there is work for, up to the CPUs or 32",
        read_by=["eval"],
    )
    max_concurrent: int = count(
        64, "A worker has at most this many calls of an `async` function open at once", read_by=["eval"]
    )
    timeout_s: float | None = key(
        None,
        "A call is [killed](failures.md) if it takes more seconds than this",
        above=0,
        unset="60, or 600 with a judge, or 1800 for a whole batch",
        read_by=["eval"],
    )
    max_timeout_share: float = key(
        0.5, "The run stops if more than this share of a batch's calls time out", least=0, most=1, read_by=["eval"]
    )
    max_error_share: float = key(
        0.1,
        "The run stops if more than this share of a batch's calls raise an exception",
        least=0,
        most=1,
        read_by=["eval"],
    )
    failure_score: float | None = key(
        None,
        "A response that got no score of its own, by a [failure](failures.md), gets this one",
        unset="just under the lowest of its batch",
        read_by=["eval"],
    )
