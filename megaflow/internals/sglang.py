"""All the private names of SGLang that megaflow uses."""

from collections.abc import Callable
from typing import Any

# The targets of hooks, below `sglang.srt`.
BIND_THREADS = "distributed.bootstrap._bind_threads_if_cpu"
INITIALIZE_THREADS = "distributed.bootstrap._init_cpu_threads_env"
PREPARE_PROCESSES = "entrypoints.engine._set_envs_and_config"


def cache_capacity(server: Any) -> int:
    """Return the number of tokens that an engine's KV cache holds."""
    return server._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"]


def after_collecting_routes(then: Callable[[Any], None]) -> None:
    """Have a scheduler call `then` with each request that finishes, once it has its `routed_experts`."""
    from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor

    collect = SchedulerBatchResultProcessor._maybe_collect_routed_experts

    def collect_and_then(processor: Any, request: Any) -> None:
        collect(processor, request)
        then(request)

    SchedulerBatchResultProcessor._maybe_collect_routed_experts = collect_and_then


def allow_dp_attention_on_cpu() -> None:
    """Choose SGLang's own CPU branches for pinning and for collectives. It knows only its AMX build as a CPU."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import dp_attention
    from sglang.srt.model_executor import forward_batch_info

    forward_batch_info._is_cpu = True
    parallel_state._is_cpu = True
    dp_attention.memcpy_func = dp_attention.memcpy_cpu


def gather_padded_logits() -> None:
    """Mend the gathering of logits under DP attention, which overlooks that a vocabulary may be padded."""
    from sglang.srt.layers.logits_processor import LogitsProcessor
    from sglang.srt.runtime_context import get_parallel

    def gather(processor: Any, logits: Any) -> Any:
        return get_parallel().attn_tp_group.all_gather(logits, dim=-1)[:, : processor.vocab_size]

    LogitsProcessor._gather_attn_tp_logits = gather


def is_paused(scheduler: Any) -> bool:
    return scheduler._engine_paused
