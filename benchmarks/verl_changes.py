"""What `versus_verl.py` changes in verl 0.9.1. Each process that imports verl imports this; no file is edited.

Some changes let it run on megaflow's release of SGLang. The others make it faster.
"""

import dataclasses
import functools
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

ATTENTION = "packed_rows"  # transformers would look on the Hub for a name with "flash" in it
_POLL_S = 0.1  # verl's own is 2


def _adapt_server(module: ModuleType) -> None:
    import msgspec
    from sglang.srt.entrypoints import engine

    engine.run_scheduler_process = _run_scheduler
    # verl asks which fields `ServerArgs` has, as it would a dataclass. It is a msgspec struct now.
    names = [field.name for field in msgspec.structs.fields(module.ServerArgs)]
    module.ServerArgs.__dataclass_fields__ = dataclasses.make_dataclass("Fields", names).__dataclass_fields__


def _run_scheduler(*arguments: Any, **options: Any) -> None:
    """As in megaflow, SGLang waits for the device before it unmaps memory. The null GPU would stop it otherwise."""
    from sglang.srt.managers.scheduler import run_scheduler_process

    from megaflow.engines.sglang.cuda import wait_before_unmapping

    wait_before_unmapping()
    run_scheduler_process(*arguments, **options)


def _update_weights_in_a_session(module: ModuleType) -> None:
    """SGLang takes weights only between `begin_weight_update` and `end_weight_update`."""
    update_weights = module.ServerAdapter.update_weights

    class Client(module.AsyncHttpServerAdapter):
        async def begin_weight_update(self) -> None:
            await self._make_async_request("begin_weight_update", {"selector": "all"})

        async def end_weight_update(self) -> None:
            await self._make_async_request("end_weight_update", {})

    async def in_a_session(adapter: Any, *arguments: Any, **options: Any) -> None:
        await adapter._init_server_adapter()
        await adapter._engine.begin_weight_update()
        await update_weights(adapter, *arguments, **options)
        await adapter._engine.end_weight_update()

    module.AsyncHttpServerAdapter = Client
    module.ServerAdapter.update_weights = in_a_session


def _finish_buckets_before_sending(module: ModuleType) -> None:
    """PyTorch has SGLang wait for a bucket by an event between processes, which the null GPU takes for a race."""
    import torch

    send = module.sgl_update_weights

    async def finish_and_send(**options: Any) -> Any:
        torch.cuda.current_stream().synchronize()
        return await send(**options)

    module.sgl_update_weights = finish_and_send


def _adapt_sync(module: ModuleType) -> None:
    _update_weights_in_a_session(module)
    _finish_buckets_before_sending(module)


def _poll_more_often(module: ModuleType) -> None:
    """The trainer sleeps between its looks for finished samples, and no key says for how long."""
    module.ReplayBuffer.__init__ = functools.partialmethod(module.ReplayBuffer.__init__, poll_interval=_POLL_S)


def _offer_packed_attention(module: ModuleType) -> None:
    """verl packs rows for FlashAttention-2, which is not installed. FlashAttention-4 is faster on Hopper."""
    import transformers

    transformers.AttentionInterface.register(ATTENTION, _packed_attention)


@functools.lru_cache(maxsize=1)  # by the tensor's identity, so the host waits once a micro-batch and not once a layer
def _rows_of(position_ids: Any) -> tuple[Any, int]:
    """Return where a pack's rows begin and end, and the length of the longest."""
    import torch

    positions = position_ids.flatten()
    bounds = torch.cat([positions, positions.new_zeros(1)]).eq(0).nonzero().flatten().int()
    return bounds, int(positions.max()) + 1


def _packed_attention(
    layer: Any, query: Any, key: Any, value: Any, mask: None, *, scaling: float, position_ids: Any, **options: Any
) -> tuple[Any, None]:
    from flash_attn.cute import flash_attn_varlen_func

    if len(query) != 1 or mask is not None or options.get("sliding_window"):
        raise ValueError("this attention takes one pack of causal rows, without a mask or a window")
    bounds, longest = _rows_of(position_ids)
    heads = [each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value)]
    sizes = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
    output, _ = flash_attn_varlen_func(*heads, **sizes, softmax_scale=scaling, causal=True)
    return output.unsqueeze(0), None


_CHANGES: dict[str, Callable[[ModuleType], None]] = {
    "verl.workers.rollout.sglang_rollout.async_sglang_server": _adapt_server,
    "verl.workers.rollout.sglang_rollout.sglang_rollout": _adapt_sync,
    "verl.trainer.ppo.v1.replay_buffer": _poll_more_often,
    "verl.workers.config.model": _offer_packed_attention,
}


class _ChangingLoader(importlib.machinery.SourceFileLoader):
    """Changes a module once it has run, so that no process imports more than it would have."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _CHANGES[self.name](module)

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        if name not in _CHANGES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec


sys.modules.setdefault("megatron", None)  # verl would import it for nothing, and its kernels make demands of the host
sys.meta_path.insert(0, _ChangingLoader)
