"""The training rows in the order in which a run uses them."""

import threading
from collections import deque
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
        self._lock = threading.Lock()
        # Rows that the sampler has passed and no step has had: those being sampled ahead, and those that come next.
        self._lent: list[int] = []
        self._waiting: deque[int] = deque()

    @property
    def epoch(self) -> int:
        """Return the epoch of the latest step, from 0."""
        with self._lock:
            batches_ahead = (len(self._lent) + len(self._waiting)) // self._sampler.batch_size
            return replace(self._sampler, drawn=self._sampler.drawn - batches_ahead).epoch

    @property
    def columns(self) -> list[str]:
        return list(self._rows.batch([0]).columns)

    def draw(self) -> Batch:
        with self._lock:
            return self._rows.batch([self._next_row() for _ in range(self._sampler.batch_size)])

    def peek(self, draws: int) -> Batch:
        """Return the rows of the next few draws, without making them."""
        sampler = replace(self._sampler)
        rows = [*self._waiting, *(row for _ in range(draws) for row in sampler.draw())]
        return self._rows.batch(rows[: draws * sampler.batch_size])

    def lend(self, row: int | None = None) -> Batch:
        """Return the next row, or one that is `untrained`. Until it is settled, a resumed run would get it again."""
        with self._lock:
            if row is None:
                row = self._next_row()
            else:
                self._waiting.remove(row)
            self._lent.append(row)
        return self._rows.batch([row])

    def settle(self, lent: Batch) -> None:
        """Take note that a row has been trained on, or that the run has chosen not to."""
        with self._lock:
            self._lent.remove(int(lent["row"]))

    def untrained(self, row: int) -> Batch | None:
        """Return a row if the checkpoint had it as drawn and not trained, and it has not been handed out since."""
        return self._rows.batch([row]) if row in self._waiting else None

    def state(self) -> dict[str, Any]:
        with self._lock:
            untrained = [*self._lent, *self._waiting]
            return self._sampler.state() | {"sha256": self._checksum} | ({"untrained": untrained} if untrained else {})

    def restore(self, state: dict[str, Any]) -> None:
        self._sampler.restore(state)
        self._waiting = deque(row for row in state.get("untrained", ()) if row < len(self._rows))
        if state["rows"] != len(self._rows):
            notice(f"the training data had {state['rows']} rows and now has {len(self._rows)}, so its order is new")
        elif state.get("sha256", self._checksum) != self._checksum:
            notice("the training files have changed since the checkpoint; the run goes on at the same position in them")

    def _next_row(self) -> int:
        if not self._waiting:
            self._waiting.extend(self._sampler.draw())
        return self._waiting.popleft()
