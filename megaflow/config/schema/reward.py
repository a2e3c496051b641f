"""The keys that say how rules score a response."""

from dataclasses import dataclass, field
from typing import Any

from megaflow.config.schema.key import key


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = key(None, "A Python file with your function")
    name: str = key("compute_score", "The function's name")
    reward_kwargs: dict[str, Any] = key({}, "Its further keyword arguments")


@dataclass(frozen=True)
class RewardConfig:
    scorer: str | None = key(None, "A built-in scorer for all rows", unset="by data source")
    custom_reward_function: RewardFunctionConfig = field(default_factory=RewardFunctionConfig)
    truncated_score: float | None = key(
        None, "The score of a response that the length limit cut off. Its `acc` is then 0", unset="scored as usual"
    )
