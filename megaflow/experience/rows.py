"""The training rows in the order in which a run uses them."""

from dataclasses import replace
from typing import Any

from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.data.examples import Examples
from megaflow.data.prompts import Prompts
from megaflow.data.sampler import Sampler
from megaflow.tracking.console import notice


class RowStream:
    """Endless batches of training rows, from a position that checkpoints keep."""

    def __init__(self, rows: Prompts | Examples, checksum: str, config: Config) -> None:
        """The `checksum` is of the files that the rows came from."""
        self._rows = rows
        self._checksum = checksum
        self._sampler = Sampler(len(rows), config.data.train_batch_size, config.trainer.seed, config.data.shuffle)

    @property
    def epoch(self) -> int:
        return self._sampler.epoch

    @property
    def columns(self) -> list[str]:
        return list(self._rows.batch([0]).columns)

    def draw(self) -> Batch:
        return self._rows.batch(self._sampler.draw())

    def peek(self, draws: int) -> Batch:
        """Return the rows of the next few draws, without making them."""
        sampler = replace(self._sampler)
        return self._rows.batch(row for _ in range(draws) for row in sampler.draw())

    def state(self) -> dict[str, Any]:
        return self._sampler.state() | {"sha256": self._checksum}

    def restore(self, state: dict[str, Any]) -> None:
        self._sampler.restore(state)
        if state["rows"] != len(self._rows):
            notice(f"the training data had {state['rows']} rows and now has {len(self._rows)}, so its order is new")
        elif state.get("sha256", self._checksum) != self._checksum:
            notice("the training files have changed since the checkpoint; the run goes on at the same position in them")
