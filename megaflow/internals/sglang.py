"""All the private names of SGLang that megaflow uses."""

from typing import Any

from torch import Tensor

# The targets of hooks, below `sglang.srt`.
BIND_THREADS = "distributed.bootstrap._bind_threads_if_cpu"
INITIALIZE_THREADS = "distributed.bootstrap._init_cpu_threads_env"
COMPUTE_HEAD = "layers.logits_processor.LogitsProcessor._compute_lm_head"
PREPARE_PROCESSES = "entrypoints.engine._set_envs_and_config"


def cache_capacity(server: Any) -> int:
    """Return the number of tokens that an engine's KV cache holds."""
    return server._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"]


def is_paused(scheduler: Any) -> bool:
    return scheduler._engine_paused


class OwnDecodeAttention:
    """A mixin for `TorchNativeAttnBackend`, which hands `decode` each batch that has one new token a request."""

    is_one_token_each: bool

    def decode(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def _run_sdpa_forward_decode(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.decode(*args, **kwargs)

    def _run_sdpa_forward_extend(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_one_token_each:
            return self.decode(*args, **kwargs)
        return super()._run_sdpa_forward_extend(*args, **kwargs)  # type: ignore[misc]
