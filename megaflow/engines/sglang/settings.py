"""What a rollout replica is told, and the SGLang arguments that follow from it. Imports no SGLang."""

import json
import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from megaflow.config.schema.rollout import RolloutConfig
from megaflow.engines.sglang.overrides import config_overrides
from megaflow.engines.sglang.stop_strings import STOP_PARAMETER
from megaflow.errors import UserError
from megaflow.models.hub import Model
from megaflow.weights.rendezvous import peer_timeout

_CPU_CACHE_BYTES = 2 << 30
# SGLang keeps a few positions of its context back.
CONTEXT_MARGIN = 8
# An argument with one of these in its name may change how SGLang stores its parameters.
_LAYOUT_WORDS = ("quant", "torchao", "moe_", "eplb", "expert", "dp_", "lm_head", "lora", "model_impl", "offload")
_FP32_HEAD = "enable_fp32_lm_head"  # it changes only the type of the head's result
_OVERRIDES = "json_model_override_args"
_DP_SWITCHES = ("enable_dp_attention", "enable_dp_lm_head")  # verl's scripts turn them on beside their DP size
_STATES_A_REQUEST = 4  # SGLang reserves three, and the fourth holds a prefix
# What SGLang itself sets aside for activations and CUDA graphs, which grows with the card.
_WORK_SHARE = 0.15
_MOST_WORK_BYTES = 13 << 30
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
    is_for_training: bool = True  # if not, the responses come without their experts, even under routing replay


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

    def __post_init__(self) -> None:
        if self.reads_weights and self.model.spec.quantization and self.device_type == "cpu":
            raise UserError(
                f"SGLang cannot read the quantised weights in {self.model.folder} on a CPU. "
                "Write them as plain ones with `megaflow convert`, and use that folder"
            )

    @property
    def samples_undisturbed(self) -> bool:
        """Say whether requests come as a step's whole batch. With agents, a judge or asynchrony they keep arriving."""
        return not (self.samples_ahead or self.config.has_agents or self.reads_weights)

    @property
    def requests_at_once(self) -> int:
        """Return the most requests that a replica, or one of its DP groups, is expected to run at a time."""
        return requests_a_replica(self.config, self.max_requests, self.replicas * self.config.data_parallel_size)

    def arguments(self) -> dict[str, Any]:
        config = self.config
        spec = self.model.spec
        context = self.max_length + CONTEXT_MARGIN
        dp = config.data_parallel_size
        requests = min(math.ceil(config.max_num_seqs / dp), self.max_requests)  # of one DP group
        # The driver has its own deadline, and can tell a hang from a kernel that is being compiled.
        timeout_s = math.ceil(peer_timeout().total_seconds())
        arguments = {
            "model_path": str(self.model.folder),
            "load_format": "auto" if self.reads_weights else "dummy",
            "dtype": str(self.dtype).removeprefix("torch."),
            "device": self.device_type,
            "tp_size": config.replica_size,
            "ep_size": config.expert_parallel_size,
            "skip_tokenizer_init": True,
            "context_length": context,
            "mem_fraction_static": config.gpu_memory_utilization / config.replicas_per_device,
            "max_running_requests": requests * dp,
            "enable_deterministic_inference": config.deterministic,
            "sleep_on_idle": True,
            "log_level": "warning",
            "watchdog_timeout": timeout_s,
            "dist_timeout": timeout_s,
            _FP32_HEAD: True,  # as in the trainer: rounding the logits to bf16 would widen the log-prob gap
        }
        if dp > 1:
            arguments |= {"attn_dp_size": dp, "enable_dp_lm_head": True}
        if spec.shared_ffn:  # on a GPU it would become one more routed expert, which changes the parameters' shapes
            arguments["disable_shared_experts_fusion"] = True
        if spec.has_sinks:  # one cache for all layers, as other families with windows have
            arguments["disable_hybrid_swa_memory"] = True
        overrides = config_overrides(spec, self.device_type, context)
        if spec.quantization and not self.reads_weights:  # the trainer sends plain weights
            arguments["quantization"] = "unquant"
            overrides["quantization_config"] = None
        arguments |= (
            self._gpu_arguments(requests) if self.device_type == "cuda" else self._cpu_arguments(requests, context)
        )
        return arguments | extra_arguments(config) | {_OVERRIDES: json.dumps(overrides | _own_overrides(config))}

    def _gpu_arguments(self, requests: int) -> dict[str, Any]:
        config = self.config
        spec = self.model.spec
        arguments: dict[str, Any] = {
            "enable_memory_saver": bool(config.free_cache_engine),
            "cuda_graph_max_bs_decode": min(self.requests_at_once, requests),
        }
        if config.enable_rollout_routing_replay and config.data_parallel_size > 1:
            # After a graph for prefill, SGLang would look for a DP group's routes where a decode step leaves them.
            arguments["disable_prefill_cuda_graph"] = True
        is_quantized = spec.quantization and self.reads_weights
        if self.reads_weights and config.free_cache_engine:  # no sync would bring them back
            arguments["enable_weights_cpu_backup"] = True
        if spec.experts and not is_quantized:  # other runners reorder the experts' weights
            arguments["moe_runner_backend"] = "triton"
        return arguments

    def _cpu_arguments(self, requests: int, context: int) -> dict[str, Any]:
        """Size the caches, of which SGLang would otherwise make a share of the host's memory."""
        spec = self.model.spec
        recurrent = spec.recurrent_layers
        room = _CPU_CACHE_BYTES // self.config.replicas_per_device
        if recurrent:
            room //= 2
        cached = spec.latent.cached_size if spec.latent else 2 * spec.key_value_size
        token_bytes = (spec.layers - recurrent) * cached * self.dtype.itemsize
        tokens = max(min(requests * context, room // token_bytes), 2 * context, 1024)
        arguments: dict[str, Any] = {"max_total_tokens": tokens}
        if spec.delta:
            state_bytes = recurrent * spec.delta.state_size * torch.float32.itemsize
            states = max(min(_STATES_A_REQUEST * requests, room // state_bytes), 2 * _STATES_A_REQUEST)
            arguments["max_mamba_cache_size"] = states * self.config.data_parallel_size
            arguments["disable_overlap_schedule"] = True  # its way of keeping states for that needs Triton
        return arguments

    def sampling_parameters(self, sampling: Sampling, seed: int | None = None) -> dict[str, Any]:
        """Spell out every sampling parameter, so that no generation_config.json can make samples off-policy."""
        stop_strings = {"custom_params": {STOP_PARAMETER: list(sampling.stop)}} if sampling.stop else {}
        return stop_strings | {
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "sampling_seed": seed,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            "stream_interval": sampling.max_tokens + 1,  # only whole responses are wanted
            "stop_token_ids": [*self.stop_tokens, *sampling.stop_tokens],
        }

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


def _own_overrides(config: RolloutConfig) -> dict[str, Any]:
    """Return the user's changes to config.json, which may be written as a mapping or as JSON."""
    overrides = extra_arguments(config).get(_OVERRIDES) or {}
    return dict(json.loads(overrides) if isinstance(overrides, str) else overrides)


def unknown_layout_arguments(config: RolloutConfig) -> list[str]:
    names = [name for name in extra_arguments(config) if name != _FP32_HEAD]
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
