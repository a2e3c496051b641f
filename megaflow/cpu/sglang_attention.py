"""Decode attention for SGLang on a CPU: one SDPA call a layer, where the stock backend makes one a request."""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch import Tensor

from megaflow.internals.sglang import OwnDecodeAttention


class BatchedDecode(OwnDecodeAttention, TorchNativeAttnBackend):
    def init_forward_metadata(self, batch: Any) -> None:
        super().init_forward_metadata(batch)
        # Samples of a cached prompt also begin with one token each.
        self.is_one_token_each = len(batch.input_ids) == len(batch.seq_lens)
        if self.is_one_token_each:
            slots = self.req_to_token_pool.req_to_token[batch.req_pool_indices, : int(batch.seq_lens.max())]
            is_used = torch.arange(slots.shape[1]) < batch.seq_lens[:, None]
            # A free slot may hold NaN, which no mask removes, so short requests repeat their first slot.
            self._slots = slots.where(is_used, slots[:, :1]).flatten()
            self._mask = torch.where(is_used, 0.0, -torch.inf)[:, None, None]

    def decode(
        self, query: Tensor, output: Tensor, key_cache: Tensor, value_cache: Tensor, *_: Any, scaling: float, **__: Any
    ) -> Tensor:
        """Sliding windows need no handling: a run whose sequences could outgrow one is refused."""
        requests = len(query)
        kv_heads = key_cache.shape[1]
        key, value = (
            cache.index_select(0, self._slots).unflatten(0, (requests, -1)).transpose(1, 2)
            for cache in (key_cache, value_cache)
        )
        # The query heads that share a KV head stand in for a sequence of queries.
        attended = torch.nn.functional.scaled_dot_product_attention(
            query.unflatten(1, (kv_heads, -1)), key, value, attn_mask=self._mask.to(query.dtype), scale=scaling
        )
        return output.copy_(attended.flatten(1, 2))
