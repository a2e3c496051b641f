"""What a rollout replica is told, and the SGLang arguments that follow from it. Imports no SGLang."""

import importlib.metadata
import math
import os
import runpy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from megaflow.config.schema.rollout import RolloutConfig
from megaflow.models.hub import Model
from megaflow.weights.rendezvous import peer_timeout

_CPU_CACHE_BYTES = 2 << 30
# SGLang keeps a few positions of its context back.
_CONTEXT_MARGIN = 8
_LEAST_TEMPERATURE = 0.01  # the trainer divides its logits by it
# Arguments that follow from megaflow's own keys, or that would change which rank is on which device.
_RESERVED = frozenset(
    "model_path dtype device load_format tp_size ep_size dp_size pp_size nnodes node_rank base_gpu_id gpu_id_step "
    "dist_init_addr skip_tokenizer_init context_length random_seed mem_fraction_static max_running_requests "
    "enable_deterministic_inference enable_memory_saver".split()
)
# An argument with one of these in its name may change how SGLang stores its parameters.
_LAYOUT_WORDS = ("quant", "torchao", "moe_", "eplb", "expert", "dp_", "lm_head", "lora", "model_impl", "offload")
_FP32_HEAD = "enable_fp32_lm_head"  # it changes only the type of the head's result
_UNEVEN_SHARE = 1.25  # requests are dealt in whole groups, so a replica may get more than its share


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy."""

    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    stop: tuple[str, ...] = ()  # a response ends with the token that completes one of these
    stop_tokens: tuple[int, ...] = ()  # besides the model's own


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
    replicas: int = 1
    samples_ahead: bool = False  # so that requests stay in flight through syncs and other roles' work

    def arguments(self) -> dict[str, Any]:
        config = self.config
        spec = self.model.spec
        context = self.max_length + _CONTEXT_MARGIN
        requests = min(config.max_num_seqs, self.max_requests)
        # The driver has its own deadline, and can tell a hang from a kernel that is being compiled.
        timeout_s = math.ceil(peer_timeout().total_seconds())
        arguments = {
            "model_path": str(self.model.folder),
            "load_format": "auto" if self.reads_weights else "dummy",
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": self.device_type,
            "tp_size": config.tensor_model_parallel_size,
            "ep_size": config.expert_parallel_size,
            "skip_tokenizer_init": True,
            "context_length": context,
            "mem_fraction_static": config.gpu_memory_utilization,
            "max_running_requests": requests,
            "enable_deterministic_inference": config.deterministic,
            "sleep_on_idle": True,
            "log_level": "warning",
            "watchdog_timeout": timeout_s,
            "dist_timeout": timeout_s,
            _FP32_HEAD: True,  # as in the trainer: rounding the logits to bf16 would widen the log-prob gap
        }
        if self.device_type == "cuda":
            arguments["enable_memory_saver"] = bool(config.free_cache_engine)
            arguments["cuda_graph_max_bs_decode"] = requests_a_replica(config, self.max_requests, self.replicas)
            if spec.experts:  # other runners reorder the experts' weights
                arguments["moe_runner_backend"] = "triton"
        else:
            token_bytes = 2 * spec.layers * spec.key_value_size * self.dtype.itemsize
            arguments["max_total_tokens"] = max(
                min(requests * context, _CPU_CACHE_BYTES // token_bytes), 2 * context, 1024
            )
        return arguments | extra_arguments(config)

    def warm_up_samplings(self) -> list[Sampling]:
        """Return a short form of each way in which the run samples."""
        ways = self.config, self.config.val_kwargs
        samplings = [Sampling(2, way.temperature, way.top_p, way.top_k) for way in ways]
        return list(dict.fromkeys([*samplings, Sampling(2, temperature=0)]))


def requests_a_replica(config: RolloutConfig, requests: int, replicas: int) -> int:
    """Return the most of a batch's requests that one replica runs at a time. It has CUDA graphs for that many."""
    share = math.ceil(_UNEVEN_SHARE * requests / replicas / config.n) * config.n
    return min(share, requests, config.max_num_seqs)


def extra_arguments(config: RolloutConfig) -> dict[str, Any]:
    return dict(config.engine_kwargs.get("sglang") or {})


def unknown_layout_arguments(config: RolloutConfig) -> list[str]:
    names = [name for name in extra_arguments(config) if name != _FP32_HEAD]
    return [name for name in names if any(word in name for word in _LAYOUT_WORDS)]


def sends_whole_tensors(config: RolloutConfig) -> bool:
    backend = config.checkpoint_engine.backend
    return backend == "full" or (backend == "auto" and bool(unknown_layout_arguments(config)))


def nccl_environment(config: RolloutConfig) -> dict[str, str]:
    """Return what SGLang sets for itself, and a trainer must set too before they can share a communicator."""
    environment = {name: os.environ.get(name, "0") for name in ("NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE")}
    if config.deterministic and config.tensor_model_parallel_size > 1:
        environment |= {"NCCL_ALGO": "allreduce:tree", "NCCL_MIN_NCHANNELS": "8", "NCCL_MAX_NCHANNELS": "8"}
    return environment


def _sglang_argument_names() -> tuple[str, ...]:
    """Read the names from the one file that lists them, since importing SGLang takes many seconds."""
    file = importlib.metadata.distribution("sglang").locate_file("sglang/srt/arg_groups/field_order.py")
    return tuple(runpy.run_path(str(file))["POSITIONAL_FIELD_ORDER"])


def engine_faults(config: RolloutConfig, trains: bool = True) -> Iterator[str]:
    if trains and config.temperature < _LEAST_TEMPERATURE:
        yield f"rollout.temperature={config.temperature:g} should be at least {_LEAST_TEMPERATURE} in training"
    if set(config.engine_kwargs) - {"sglang"} or not isinstance(config.engine_kwargs.get("sglang") or {}, dict):
        yield "rollout.engine_kwargs takes only SGLang's arguments, as rollout.engine_kwargs.sglang.NAME=VALUE"
        return
    for name in extra_arguments(config):
        if name in _RESERVED:
            yield f"rollout.engine_kwargs.sglang.{name} cannot be set: megaflow derives it from its own keys"
        elif name not in _sglang_argument_names():
            yield f"rollout.engine_kwargs.sglang.{name} is not an argument of SGLang"
    if config.checkpoint_engine.backend == "direct" and (names := unknown_layout_arguments(config)):
        yield f"rollout.checkpoint_engine.backend=direct cannot follow SGLang's {names[0]}; use auto or full"
