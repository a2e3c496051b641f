"""Compute a decode step once for the samples that are still alike.

A GPU takes a further row almost for nothing, but a CPU pays for each. Requests are *twins* in a step if they have the
same cached history and the same new token. One of them runs, and the others get copies of its keys, values and logits.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Histories:
    """A number for each slot of the cache. Two slots have the same number only if twins have written them."""

    def __init__(self, slots: int) -> None:
        self._numbers = np.zeros(slots, np.int64)
        self._used = 1  # 0 stands for the empty history

    def of(self, slots: Tensor) -> np.ndarray:
        return self._numbers[slots.numpy()]

    def renew(self, slots: Tensor, kinds: np.ndarray) -> None:
        self._numbers[slots.numpy()] = self._used + kinds
        self._used += len(kinds)


def without_twins(original: Callable[..., Any], runner: Any, batch: Any, **options: Any) -> Any:
    """Run a forward pass of SGLang's."""
    model_runner = runner.model_runner
    histories = _histories_of(model_runner)
    if histories is None:
        return original(runner, batch, **options)
    slots = batch.out_cache_loc
    if not _is_decoding(batch):
        histories.renew(slots, np.arange(len(slots)))
        return original(runner, batch, **options)

    previous = model_runner.req_to_token_pool.req_to_token[batch.req_pool_indices, batch.seq_lens - 2]
    history = np.where(batch.seq_lens.numpy() > 1, histories.of(previous), 0)
    keys = np.stack([history, batch.input_ids.numpy()], 1)
    _, distinct, kinds = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    histories.renew(slots, kinds)
    if len(distinct) == len(kinds):
        return original(runner, batch, **options)

    outputs = original(runner, _decode_step_of(batch, torch.from_numpy(distinct)), **options)
    outputs.next_token_logits = outputs.next_token_logits.index_select(0, torch.from_numpy(kinds))
    sources = slots[distinct[kinds]]
    is_twin = sources != slots
    _copy_slots(model_runner.token_to_kv_pool, sources[is_twin], slots[is_twin])
    return outputs


@cache
def _histories_of(model_runner: Any) -> _Histories | None:
    """Return None if a request has more state than keys and values, or if other ranks count on the batch's size."""
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool

    pool = model_runner.token_to_kv_pool
    arguments = model_runner.server_args
    if type(pool) is not MHATokenToKVPool or arguments.enable_return_routed_experts or arguments.attn_dp_size > 1:
        return None
    return _Histories(pool.size + pool.page_size)


def _is_decoding(batch: Any) -> bool:
    """Samples of a cached prompt also begin with one token each. A scored token needs more than the next logits."""
    if batch.forward_mode.is_decode():
        return True
    return set(batch.extend_seq_lens_cpu or []) == set(batch.extend_logprob_start_lens_cpu or [1]) == {1}


def _decode_step_of(batch: Any, rows: Tensor) -> Any:
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    names = "input_ids", "positions", "req_pool_indices", "seq_lens", "seq_lens_cpu", "out_cache_loc"
    chosen = {name: getattr(batch, name)[rows] for name in names}
    total = int(chosen["seq_lens"].sum())
    return replace(batch, forward_mode=ForwardMode.DECODE, batch_size=len(rows), seq_lens_sum=total, **chosen)


def _copy_slots(pool: Any, sources: Tensor, targets: Tensor) -> None:
    for buffer in *pool.k_buffer, *pool.v_buffer:
        buffer.index_copy_(0, targets, buffer.index_select(0, sources))
