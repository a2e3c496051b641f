"""The keys under `judge`."""

from dataclasses import dataclass, fields
from typing import Any

from megaflow.config.schema.key import count, key
from megaflow.config.schema.rollout import RolloutConfig

JUDGE_ROLE = "judge"


@dataclass(frozen=True)
class JudgeConfig:
    model_path: str | None = key(
        None, "SGLang serves this language model to your reward function as a [judge](judge.md)"
    )
    max_model_len: int = count(
        8192, "A request may have this many tokens with its reply, as far as the model's context allows"
    )
    tensor_model_parallel_size: int = count(
        1, "Each layer of a replica is divided over this many devices. Replicas fill the judge's pool"
    )
    data_parallel_size: int = count(1, "A replica of a model with experts has this many groups of DP attention")
    expert_parallel_size: int = count(1, "A replica's experts are dealt into this many parts")
    gpu_memory_utilization: float = key(
        0.5, "The judge may take this share of a GPU for its weights and cache", above=0, below=1
    )
    max_num_seqs: int = count(1024, "A replica runs at most this many requests at once")
    deterministic: bool = key(False, "A reply then depends only on the request and `trainer.seed`")
    free_cache_engine: bool | None = key(
        None,
        "The judge releases its cache, and moves its weights to the host, while another role works",
        unset="true on a shared GPU",
    )
    engine_kwargs: dict[str, Any] = key(
        {"sglang": {}}, "SGLang gets these further arguments, as `judge.engine_kwargs.sglang.NAME=VALUE`"
    )

    def as_rollout(self) -> RolloutConfig:
        """Return the same settings as the keys of a rollout, which is served in the same way."""
        return RolloutConfig(**{each.name: getattr(self, each.name) for each in fields(self)[1:]})
