"""The order in which training rows are used."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass
class Sampler:
    """Endless batches of row indices. Each epoch drops its incomplete last batch. `drawn` is the only state."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool
    drawn: int = 0

    @property
    def batches_per_epoch(self) -> int:
        return self.rows // self.batch_size

    @property
    def epoch(self) -> int:
        """Return the epoch of the last batch drawn, from 0."""
        return max(self.drawn - 1, 0) // self.batches_per_epoch

    def state(self) -> dict[str, int]:
        epoch, index = divmod(self.drawn, self.batches_per_epoch)
        return {"epoch": epoch, "rows_used": index * self.batch_size, "rows": self.rows}

    def restore(self, state: dict[str, int]) -> None:
        """Go on from a saved position. With another batch size, that is the first batch that holds no used row."""
        index = min(math.ceil(state["rows_used"] / self.batch_size), self.batches_per_epoch)
        self.drawn = state["epoch"] * self.batches_per_epoch + index

    def draw(self) -> list[int]:
        epoch, index = divmod(self.drawn, self.batches_per_epoch)
        self.drawn += 1
        order = _shuffled(self.rows, self.seed, epoch) if self.shuffle else range(self.rows)
        return [int(row) for row in order[index * self.batch_size : (index + 1) * self.batch_size]]


@lru_cache(maxsize=2)  # a flow may draw from a second data set beside its prompts
def _shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)
