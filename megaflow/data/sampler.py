"""The order in which training rows are used."""

from dataclasses import dataclass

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
        """That of the last batch drawn, from 0."""
        return max(self.drawn - 1, 0) // self.batches_per_epoch

    def draw(self) -> list[int]:
        epoch, index = divmod(self.drawn, self.batches_per_epoch)
        self.drawn += 1
        order = np.random.default_rng([self.seed, epoch]).permutation(self.rows) if self.shuffle else range(self.rows)
        return [int(row) for row in order[index * self.batch_size : (index + 1) * self.batch_size]]
