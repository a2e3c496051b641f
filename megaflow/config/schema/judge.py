"""The keys under `judge`."""

from dataclasses import dataclass, fields
from typing import Any

from megaflow.config.schema.key import count, key
from megaflow.config.schema.rollout import RolloutConfig

JUDGE_ROLE = "judge"


@dataclass(frozen=True)
class JudgeConfig:
    model_path: str | None = key(
        None, "A language model that SGLang serves to your reward function as a [judge](judge.md)"
    )
    max_model_len: int = count(8192, "The most tokens of a request with its reply, within the model's context")
    tensor_model_parallel_size: int = count(1, "A replica has TP x DP devices, and replicas fill the judge's pool")
    data_parallel_size: int = count(1, "Groups of DP attention in a replica with experts")
    expert_parallel_size: int = count(1, "EP inside a replica")
    gpu_memory_utilization: float = key(0.5, "Its share of a GPU", above=0, below=1)
    max_num_seqs: int = count(1024, "Requests that a replica runs at once")
    deterministic: bool = key(False, "A reply depends only on the request and `trainer.seed`")
    free_cache_engine: bool | None = key(
        None, "Release its cache, and move its weights to the host, while another role works", unset="on a shared GPU"
    )
    engine_kwargs: dict[str, Any] = key(
        {"sglang": {}}, "Other SGLang arguments, as `judge.engine_kwargs.sglang.NAME=VALUE`"
    )

    def as_rollout(self) -> RolloutConfig:
        """Return the same settings as the keys of a rollout, which is served in the same way."""
        return RolloutConfig(**{each.name: getattr(self, each.name) for each in fields(self)[1:]})
