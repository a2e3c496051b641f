"""Attention for SGLang on a CPU, with windows and sinks. Decoding takes all of a batch's requests at once."""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor
from torch.nn.functional import embedding, pad, scaled_dot_product_attention


class _Visible(NamedTuple):
    """What the requests of a batch see, as rows of a cache that has a row for each slot and KV head."""

    rows: Tensor  # for each request and KV head
    mask: Tensor  # likewise


class BatchedAttention(TorchNativeAttnBackend):
    """A layer's *span* is the number of tokens that a query sees, itself included. None means all of them."""

    def init_forward_metadata(self, batch: Any) -> None:
        super().init_forward_metadata(batch)
        self._visible: dict[tuple[int | None, int], _Visible] = {}

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        """Return the length of the requests with which DP attention pads a batch."""
        return 1

    def forward_extend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, batch: Any, save_kv_cache: bool = True, sinks: Any = None
    ) -> Tensor:
        if save_kv_cache:
            self.token_to_kv_pool.set_kv_buffer(layer, KVWriteLoc(batch.out_cache_loc, self.swa_out_cache_loc), k, v)
        query = q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim)
        # Samples of a cached prompt also begin with one token each.
        if batch.forward_mode.is_decode() or set(batch.extend_seq_lens_cpu) == {1}:
            attended = self._one_token_each(query[: len(batch.seq_lens)], layer, batch, sinks)
        else:
            attended = self._request_by_request(query, layer, batch, sinks)
        if padding := len(query) - len(attended):  # under DP attention, to the length of another rank's batch
            attended = pad(attended, (0, 0, 0, 0, 0, padding))
        return attended.flatten(1)

    forward_decode = forward_extend

    def _one_token_each(self, query: Tensor, layer: Any, batch: Any, sinks: Tensor | None) -> Tensor:
        """Attend by batched products, which take a third of SDPA's time for so few queries."""
        keys, values = self._buffers(layer)
        kind = _span(layer), keys.shape[1]
        if kind not in self._visible:
            self._visible[kind] = self._find_visible(batch, *kind)
        rows, mask = self._visible[kind]
        key = embedding(rows, keys.flatten(0, 1)).float()
        # The query heads that share a KV head stand in for a sequence of queries.
        grouped = query.reshape(len(rows), -1, query.shape[-1]).float()
        scores = torch.baddbmm(mask, grouped, key.mT, alpha=layer.scaling)
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            of_sinks = sinks.float().repeat(len(query)).view(len(rows), -1, 1)
            weights = torch.cat([scores, of_sinks], -1).softmax(-1)[..., :-1]
        attended = torch.bmm(weights, embedding(rows, values.flatten(0, 1)).float())
        return attended.view(*query.shape[:2], -1).to(query.dtype)

    def _find_visible(self, batch: Any, span: int | None, heads: int) -> _Visible:
        lengths = batch.seq_lens[:, None]
        longest = int(lengths.max())
        width = min(span or longest, longest)
        first = (lengths - width).clamp(min=0)
        positions = first + torch.arange(width)
        is_used = positions < lengths
        # A free slot may hold NaN, which no mask removes, so short requests repeat their first slot.
        slots = self.req_to_token_pool.req_to_token[batch.req_pool_indices[:, None], positions.where(is_used, first)]
        rows = (slots[:, None] * heads + torch.arange(heads)[:, None]).flatten(0, 1)
        mask = torch.where(is_used, 0.0, -torch.inf).repeat_interleave(heads, 0)
        return _Visible(rows, mask[:, None])

    def _request_by_request(self, query: Tensor, layer: Any, batch: Any, sinks: Tensor | None) -> Tensor:
        counts = list(batch.extend_seq_lens_cpu)
        queries = query[: sum(counts)].split(counts)
        results = []
        for own, row, length in zip(queries, batch.req_pool_indices, batch.seq_lens.tolist(), strict=False):
            slots = self.req_to_token_pool.req_to_token[row, :length]
            key, value = (cache.index_select(0, slots).transpose(0, 1)[None] for cache in self._buffers(layer))
            results.append(_attend(own.transpose(0, 1)[None], key, value, layer, sinks)[0].transpose(0, 1))
        return torch.cat(results)

    def _buffers(self, layer: Any) -> tuple[Tensor, Tensor]:
        """Return the layer's cached keys and values, by slot, head and channel."""
        pool = self.token_to_kv_pool
        return pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)


def _span(layer: Any) -> int | None:
    """SGLang's window leaves out the query's own token, and is -1 where there is none."""
    window = layer.sliding_window_size
    return None if window is None or window < 0 else window + 1


def _attend(query: Tensor, key: Tensor, value: Tensor, layer: Any, sinks: Tensor | None) -> Tensor:
    """Attend from the last tokens of one request."""
    length = key.shape[2]
    span = _span(layer) or length
    options = {"scale": layer.scaling, "enable_gqa": True}
    if query.shape[2] == length <= span and sinks is None:
        return scaled_dot_product_attention(query, key, value, is_causal=True, **options)
    distances = torch.arange(length - query.shape[2], length)[:, None] - torch.arange(length)
    mask = torch.where((distances >= 0) & (distances < span), 0.0, -torch.inf)
    if sinks is not None:
        key, value, mask = _with_sinks(key, value, mask, sinks.view(-1, 1, 1))
    return scaled_dot_product_attention(query, key, value, mask.to(query.dtype), **options)


def _with_sinks(key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add a token whose key and value are zero, and whose score comes from the mask."""
    shape = torch.broadcast_shapes(mask.shape[:-1], sinks.shape[:-1])
    mask = torch.cat([mask.expand(*shape, -1), sinks.expand(*shape, 1)], -1)
    return pad(key, (0, 0, 0, 1)), pad(value, (0, 0, 0, 1)), mask
