"""The settings of a sampler's replicas, and what the plan and the weight sync derive from them."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from megaflow.config.schema.rollout import RolloutConfig
from megaflow.errors import UserError
from megaflow.models.hub import Model
from megaflow.sampling.messages import Sampling

# An argument with one of these in its name may change how SGLang stores its parameters.
_LAYOUT_WORDS = ("quant", "torchao", "moe_", "eplb", "expert", "dp_", "lm_head", "lora", "model_impl", "offload")
FP32_HEAD = "enable_fp32_lm_head"  # it changes only the type of the head's result
_DP_SWITCHES = ("enable_dp_attention", "enable_dp_lm_head")  # verl's scripts turn them on beside their DP size
# What SGLang itself sets aside for activations and CUDA graphs, which grows with the card.
_WORK_SHARE = 0.15
_MOST_WORK_BYTES = 13 << 30
_UNEVEN_SHARE = 1.25  # requests are dealt in whole groups, so a replica may get more than its share


@dataclass(frozen=True)
class EngineSettings:
    model: Model
    config: RolloutConfig
    dtype: torch.dtype
    device_type: str
    max_length: int  # of a prompt and its response
    max_requests: int  # at one time, over all replicas
    stop_tokens: tuple[int, ...]
    seed: int
    first_step: int = 0  # without seeds for each sample, it keeps a resumed run from drawing the same numbers again
    reads_weights: bool = False  # from the model's files, where there is no actor to send them
    keeps_weights: bool = False  # through other roles' turns on its devices, so that only a sync changes them
    takes_stop_strings: bool = False  # for which its schedulers get the tokenizer
    replicas: int = 1
    samples_ahead: bool = False  # so that requests stay in flight through syncs and other roles' work

    def __post_init__(self) -> None:
        if self.reads_weights and self.model.spec.quantization and self.device_type == "cpu":
            raise UserError(
                f"SGLang cannot read the quantised weights in {self.model.folder} on a CPU. "
                "Write them as plain ones with `megaflow convert`, and use that folder"
            )

    @property
    def drops_weights(self) -> bool:
        """Say whether releasing the replica's memory loses its weights, so that a sync has to bring them back."""
        return bool(self.config.free_cache_engine) and not (self.reads_weights or self.keeps_weights)

    @property
    def samples_undisturbed(self) -> bool:
        """Say whether requests come as a step's whole batch. With agents, a judge or asynchrony they keep arriving."""
        return not (self.samples_ahead or self.config.has_agents or self.reads_weights)

    @property
    def requests_at_once(self) -> int:
        """Return the most requests that a replica, or one of its DP groups, is expected to run at a time."""
        return requests_a_replica(self.config, self.max_requests, self.replicas * self.config.data_parallel_size)

    def warm_up_samplings(self) -> list[Sampling]:
        """Return a short form of each way in which the run samples."""
        ways = self.config, self.config.val_kwargs
        samplings = [Sampling(2, way.temperature, way.top_p, way.top_k) for way in ways]
        return list(dict.fromkeys([*samplings, Sampling(2, temperature=0)]))


def require_readable(model: Model, setting: str) -> None:
    """Refuse a model whose files SGLang is to read itself, and cannot. `setting` is the key and value that name it."""
    if set("[*?") & set(str(model.folder)):  # SGLang takes the folder for a glob, and finds no weights
        raise UserError(f"SGLang cannot read a model whose path has [, * or ?: rename {model.folder}, or link to it")
    if model.checkpoint:
        raise UserError(f"{setting} is a checkpoint; make a model of it with megaflow convert")


def requests_a_replica(config: RolloutConfig, requests: int, replicas: int) -> int:
    """Return the most of a batch's requests that one replica runs at a time. It has CUDA graphs for that many."""
    share = math.ceil(_UNEVEN_SHARE * requests / replicas / config.n) * config.n
    return min(share, requests, config.max_num_seqs)


def engine_work_bytes(card: float) -> float:
    """Return what SGLang needs while it samples, besides its weights and cache, on a card of so many bytes."""
    return min(_WORK_SHARE * card, _MOST_WORK_BYTES)


def extra_arguments(config: RolloutConfig) -> dict[str, Any]:
    given = config.engine_kwargs.get("sglang")
    arguments = given if isinstance(given, dict) else {}  # anything else is one of `engine_faults`
    implied = _DP_SWITCHES if config.data_parallel_size > 1 else ()
    return {name: value for name, value in arguments.items() if not (name in implied and value is True)}


def unknown_layout_arguments(config: RolloutConfig) -> list[str]:
    names = [name for name in extra_arguments(config) if name != FP32_HEAD]
    return [name for name in names if any(word in name for word in _LAYOUT_WORDS)]


def sends_whole_tensors(config: RolloutConfig) -> bool:
    backend = config.checkpoint_engine.backend
    return backend == "full" or (backend == "auto" and bool(unknown_layout_arguments(config)))


def nccl_environment(config: RolloutConfig) -> dict[str, str]:
    """Return what SGLang sets for itself, and a trainer must set too before they can share a communicator."""
    environment = {name: os.environ.get(name, "0") for name in ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE")}
    if config.deterministic and config.replica_size > 1:
        environment |= {"NCCL_ALGO": "allreduce:tree", "NCCL_MIN_NCHANNELS": "8", "NCCL_MAX_NCHANNELS": "8"}
    return environment
