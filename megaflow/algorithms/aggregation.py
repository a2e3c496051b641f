"""Turn per-token values into a micro-batch's share of the mini-batch's mean.

Every divisor is counted over the whole mini-batch, so shares add up to the same total however it is split.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megaflow.batch import Batch, Ragged

type Shares = tuple[Tensor, dict[str, Tensor]]  # of the mini-batch's loss, and of each metric
type Loss = Callable[[Batch], Shares]


@dataclass(frozen=True)
class Aggregation:
    mode: str
    tokens: int
    sequences: int
    scale: int
    episode_lengths: Tensor | None = None  # for each token of a micro-batch, how many its episode trains
    measured_tokens: int | None = None  # where rows are left out of an update: the trained tokens of the others

    @classmethod
    def over(cls, mask: Ragged, mode: str = "token-mean", scale: int | None = None) -> "Aggregation":
        """`mask` is that of the whole mini-batch; `scale` is the divisor of the `-norm` mode."""
        tokens = int(mask.values.sum())
        sequences = int((mask.sum() > 0).sum())
        return cls(mode, max(tokens, 1), max(sequences, 1), scale or max(mask.lengths))

    def loss(self, per_token: Tensor, mask: Ragged) -> Tensor:
        per_token = torch.where(mask.values, per_token, 0)
        if self.mode == "seq-mean-token-mean":
            lengths = mask.spread(mask.sum()) if self.episode_lengths is None else self.episode_lengths
            per_token = per_token / lengths.clamp(min=1)
        divisors = {
            "token-mean": self.tokens,
            "token-sum": 1,
            "seq-mean-token-sum": self.sequences,
            "seq-mean-token-mean": self.sequences,
            "seq-mean-token-sum-norm": self.sequences * self.scale,
        }
        return per_token.sum() / divisors[self.mode]

    def token_mean(self, per_token: Tensor, mask: Ragged) -> Tensor:
        return torch.where(mask.values, per_token.detach().float(), 0).sum() / (self.measured_tokens or self.tokens)
