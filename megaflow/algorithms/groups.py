"""Statistics over the responses to one prompt."""

import torch
from torch import Tensor

from megaflow.batch import Batch


class Groups:
    """Each result has, for every row, the value of its group. Fully masked responses are no part of a group."""

    def __init__(self, batch: Batch) -> None:
        self._index = batch["group"].unique(return_inverse=True)[1]
        self._is_counted = batch["response_mask"].sum() > 0
        self.scores: Tensor = batch["rewards"].sum().double()  # in double, equal scores have exactly their own mean
        self.size = self.sum(torch.ones_like(self.scores))
        self.centred = self.scores - self.sum(self.scores) / self.size.clamp(min=1)
        self.deviation = (self.sum(self.centred.square()) / (self.size - 1).clamp(min=1)).sqrt()

    def sum(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, self._index, values * self._is_counted)[self._index]

    def max(self, values: Tensor) -> Tensor:
        counted = torch.where(self._is_counted, values, -torch.inf)
        return torch.full_like(values, -torch.inf).scatter_reduce(0, self._index, counted, "amax")[self._index]
