"""Context parallelism. Each rank has a consecutive part of a pack, but mixes tokens for a part of the heads.

A mixer sees the whole pack, so prefix trees, windows and recurrent states work as they do on one rank.
Megatron takes the ranks of a group for DP ranks, and so adds up their gradients.
"""

import math
from typing import NamedTuple

import torch.distributed as dist
from megatron.core import tensor_parallel
from torch import Tensor

from megaflow.weights.layout import TrainLayout
from megaflow.weights.link import peer_timeout


class ContextGroup(NamedTuple):
    """The ranks that divide a pack. With no `group`, this rank has all of it, and nothing is exchanged."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, layout: TrainLayout) -> "ContextGroup":
        """Every rank of the role has to call this."""
        if layout.cp == 1:
            return cls()
        group, _ = dist.new_subgroups_by_enumeration(layout.context_groups(), timeout=peer_timeout())
        assert isinstance(group, dist.ProcessGroup)
        return cls(group, group.rank(), layout.cp)

    def own(self, length: int) -> slice:
        """Return this rank's part of so many tokens or heads."""
        share = length // self.size
        return slice(self.rank * share, (self.rank + 1) * share)

    def to_heads(self, of_own_tokens: Tensor) -> Tensor:
        """Exchange [own tokens, heads, ...] for [tokens, own heads, ...]. Heads that are too few are repeated."""
        if self.group is None:
            return of_own_tokens
        repeats = self.size // math.gcd(self.size, of_own_tokens.shape[1])
        heads = of_own_tokens.repeat_interleave(repeats, 1) if repeats > 1 else of_own_tokens
        by_receiver = heads.unflatten(1, (self.size, -1)).transpose(0, 1).flatten(0, 1)
        return tensor_parallel.all_to_all(self.group, by_receiver)

    def to_tokens(self, of_own_heads: Tensor) -> Tensor:
        """Exchange [tokens, own heads, ...] for [own tokens, heads, ...]."""
        if self.group is None:
            return of_own_heads
        by_sender = tensor_parallel.all_to_all(self.group, of_own_heads).unflatten(0, (self.size, -1))
        return by_sender.transpose(0, 1).flatten(1, 2)

    def add_up(self, own_part: Tensor) -> Tensor:
        """Give every rank the sum. Each then computes the same loss, whose gradient reaches only its own part."""
        if self.group is None:
            return own_part
        return tensor_parallel.reduce_from_tensor_model_parallel_region(own_part.clone(), group=self.group)
