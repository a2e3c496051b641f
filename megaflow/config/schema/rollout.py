"""The keys under `rollout`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

_MOST_SAMPLES = 1 << 16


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
    tensor_model_parallel_size: int = count(1, "Devices a replica", read_by=["generate"])
    expert_parallel_size: int = count(1, "EP inside a replica; it divides TP", read_by=["generate"])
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
    log_prob_max_token_len_per_gpu: int = count(16384, "Tokens a micro-batch in the actor's pass for old log-probs")
    val_kwargs: ValidationSampling = ValidationSampling()
    checkpoint_engine: SyncConfig = SyncConfig()
    engine_kwargs: dict[str, Any] = key(
        {"sglang": {}}, "Other SGLang arguments, as `rollout.engine_kwargs.sglang.NAME=VALUE`", read_by=["generate"]
    )
