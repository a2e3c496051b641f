"""The training rows in the order in which a run uses them."""

import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.data.curriculum import PromptResult
from megaflow.data.examples import Examples
from megaflow.data.prompts import Prompts
from megaflow.experience.order import RowOrder
from megaflow.tracking.console import notice


class RowStream:
    """Endless batches of training rows, from a position that checkpoints keep."""

    def __init__(self, rows: Prompts | Examples, checksum: str, config: Config) -> None:
        """The `checksum` is of the files that the rows came from."""
        self._rows = rows
        self._checksum = checksum
        self._order = RowOrder(rows, config)
        self._sampler = self._order.sampler
        self._scored: list[tuple[Batch, Batch | Future[Batch]]] = []  # what the curriculum has yet to see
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
        """Return the rows of the next few draws, without making them. No later result changes them."""
        count = draws * self._sampler.batch_size
        with self._lock:
            while len(self._waiting) < count:
                self._waiting.extend(self._order.draw())
            return self._rows.batch(list(self._waiting)[:count])

    def observe(self, responses: Batch, scores: Batch | Future[Batch]) -> None:
        """Keep some groups' results for the curriculum, whether or not they are trained on."""
        if self._order.curriculum and len(responses):  # all of a group's episodes may have failed
            with self._lock:
                self._scored.append((responses, scores))

    def end_step(self) -> None:
        """Tell the curriculum the results. It hears them only here, so that its choices do not depend on timing."""
        if not self._order.curriculum:
            return
        with self._lock:
            scored = self._scored
            self._scored = []
        results = [result for responses, scores in scored for result in _results(responses.join(scores))]
        with self._lock:
            self._order.observe(results)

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
            return self._order.state() | {"sha256": self._checksum} | ({"untrained": untrained} if untrained else {})

    def restore(self, state: dict[str, Any]) -> None:
        self._order.restore(state)
        self._waiting = deque(row for row in state.get("untrained", ()) if row < len(self._rows))
        if state["rows"] != len(self._rows):
            notice(f"the training data had {state['rows']} rows and now has {len(self._rows)}, so its order is new")
        elif state.get("sha256", self._checksum) != self._checksum:
            notice("the training files have changed since the checkpoint; the run goes on at the same position in them")

    def _next_row(self) -> int:
        if not self._waiting:
            self._waiting.extend(self._order.draw())
        return self._waiting.popleft()


def _results(scored: Batch) -> list[PromptResult]:
    scored = scored.by_episode().only("row", "group", "score", "verdict")
    groups = scored.split(scored.rows_by("group"))
    return [PromptResult(int(group["row"][0]), group["score"].tolist(), group["verdict"]) for group in groups]
