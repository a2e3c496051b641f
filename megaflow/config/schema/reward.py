"""The keys that say how rules score a response."""

from dataclasses import dataclass, field
from typing import Any

from megaflow.config.schema.key import count, key


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = key(None, "A Python file with your [function](rewards.md#your-own-function)", read_by=["eval"])
    name: str = key("compute_score", "The function's name", read_by=["eval"])
    reward_kwargs: dict[str, Any] = key({}, "Its further keyword arguments", read_by=["eval"])


@dataclass(frozen=True)
class ManagerModuleConfig:
    path: str | None = key(
        None, "A Python file with your [manager](rewards.md#reward-managers) class", read_by=["eval"]
    )


@dataclass(frozen=True)
class RewardManagerConfig:
    name: str | None = key(
        None,
        "`naive`, `dapo`, `batch`, or the class in `module.path`",
        unset="`naive`, or the file's only manager",
        read_by=["eval"],
    )
    module: ManagerModuleConfig = ManagerModuleConfig()
    source: str | None = key(
        None,
        "`importlib` goes with `module.path`",
        among=("register", "importlib"),
        unset="by `module.path`",
        read_by=["eval"],
    )


@dataclass(frozen=True)
class RewardConfig:
    scorer: str | None = key(
        None, "A [built-in scorer](rewards.md#built-in-scorers) for all rows", unset="by data source", read_by=["eval"]
    )
    custom_reward_function: RewardFunctionConfig = field(default_factory=RewardFunctionConfig)
    truncated_score: float | None = key(
        None, "The score of a response that the length limit cut off. Its `acc` is then 0", unset="scored as usual"
    )
    reward_manager: RewardManagerConfig = RewardManagerConfig()
    reward_kwargs: dict[str, Any] = key(
        {},
        "Your manager's arguments, or those of the [overlong penalty](rewards.md#the-overlong-penalty)",
        read_by=["eval"],
    )
    num_workers: int | None = count(
        None,
        "Ray workers that score",
        most=1024,
        unset="as many as there is work for, up to the CPUs or 32",
        read_by=["eval"],
    )
    max_concurrent: int = count(64, "Calls of an `async` function that a worker has open at once", read_by=["eval"])
    timeout_s: float | None = key(
        None,
        "A longer call is [killed](rewards.md#failures)",
        above=0,
        unset="60, or 600 with a judge, or 1800 for a whole batch",
        read_by=["eval"],
    )
    max_timeout_share: float = key(
        0.5, "More timeouts in a batch than this share stop the run", least=0, most=1, read_by=["eval"]
    )
    max_error_share: float = key(0.1, "Likewise for exceptions", least=0, most=1, read_by=["eval"])
    failure_score: float = key(0.0, "The score of a response whose call timed out or raised", read_by=["eval"])
