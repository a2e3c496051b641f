"""The training rows in the order in which a run uses them."""

import json
import operator
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from megaflow.batch import Batch
from megaflow.config.schema import Config
from megaflow.data.examples import Examples
from megaflow.data.order import Curriculum, EpochOrder, Mix, PromptResult, curriculum_of, source_weights
from megaflow.data.prompts import Prompts
from megaflow.errors import UserError
from megaflow.tracking.console import notice


class RowOrder:
    def __init__(self, rows: Prompts | Examples, config: Config) -> None:
        self._rows = rows
        self._config = config
        data = config.data
        self.epochs = EpochOrder(len(rows), data.train_batch_size, config.trainer.seed, data.shuffle)
        weights = source_weights(data)
        self._mix = Mix(weights, rows.sources, config.trainer.seed, data.shuffle) if weights else None
        self._offered: deque[int] = deque()  # what is left of a batch in the usual order
        self._learned: dict[str, Any] = {}
        self.curriculum = self._new_curriculum()

    def draw(self) -> list[int]:
        """Return the next batch of rows."""
        choose = self._chosen_row if self.curriculum else self._usual_row
        return [choose() for _ in range(self.epochs.batch_size)]

    def observe(self, results: Sequence[PromptResult]) -> None:
        assert self.curriculum
        self.curriculum.observe(results)
        self._saved_curriculum()  # so that a state which cannot be saved is refused long before it is

    def state(self) -> dict[str, Any]:
        further = {
            "offered": list(self._offered),
            "mix": self._mix and self._mix.state(),
            "curriculum": self.curriculum and {"name": self._curriculum_name, "state": self._saved_curriculum()},
        }
        return self.epochs.state() | {name: value for name, value in further.items() if value}

    def restore(self, state: dict[str, Any]) -> None:
        self.epochs.restore(state)
        self._offered = deque(row for row in state.get("offered", ()) if row < len(self._rows))
        if self._mix and "mix" in state:
            self._mix.restore(state["mix"])
        saved = state.get("curriculum")
        if not (self.curriculum and saved):
            return
        if saved["name"] == self._curriculum_name and state["rows"] == len(self._rows):
            self._learned = saved["state"]
            self.curriculum = self._new_curriculum()
        else:
            notice("the checkpoint's curriculum is another one, or has other rows, so this one starts afresh")

    @property
    def _curriculum_name(self) -> str:
        return str(self._config.data.curriculum).rpartition(":")[2]

    def _new_curriculum(self) -> Curriculum | None:
        kind = curriculum_of(self._config.data)
        return kind(self._rows, self._learned, self._config) if kind else None

    def _usual_row(self) -> int:
        if not self._offered:
            if self._mix:
                self.epochs.drawn += 1  # it still counts the epochs
                self._offered.extend(self._mix.next_row() for _ in range(self.epochs.batch_size))
            else:
                self._offered.extend(self.epochs.draw())
        return self._offered.popleft()

    def _chosen_row(self) -> int:
        assert self.curriculum
        row = self.curriculum.next_row(self._usual_row)
        if not hasattr(row, "__index__") or not 0 <= row < len(self._rows):
            raise UserError(f"data.curriculum chose {row!r:.40}, but the rows are numbered 0 to {len(self._rows) - 1}")
        return operator.index(row)

    def _saved_curriculum(self) -> Any:
        """Return a copy of its state as a checkpoint would give it back."""
        saved = json.loads(json.dumps(self._learned, default=repr, skipkeys=True))
        if saved != self._learned:
            raise UserError(
                "the state of data.curriculum would not come back the same from a checkpoint: it may hold only "
                "numbers, text, lists, and dicts whose keys are text"
            )
        return saved


class RowStream:
    """Endless batches of training rows, from a position that checkpoints keep."""

    def __init__(self, rows: Prompts | Examples, checksum: str, config: Config) -> None:
        """The `checksum` is of the files that the rows came from."""
        self._rows = rows
        self._checksum = checksum
        self._order = RowOrder(rows, config)
        self._epochs = self._order.epochs
        self._scored: list[tuple[Batch, Batch | Future[Batch]]] = []  # what the curriculum has yet to see
        self._lock = threading.Lock()
        # Rows that the order has passed and no step has had: those being sampled ahead, and those that come next.
        self._in_flight: list[int] = []
        self._waiting: deque[int] = deque()

    @property
    def epoch(self) -> int:
        """Return the epoch of the latest step, from 0."""
        with self._lock:
            batches_ahead = (len(self._in_flight) + len(self._waiting)) // self._epochs.batch_size
            return replace(self._epochs, drawn=self._epochs.drawn - batches_ahead).epoch

    @property
    def columns(self) -> list[str]:
        return list(self._rows.batch([0]).columns)

    def draw(self) -> Batch:
        with self._lock:
            return self._rows.batch([self._next_row() for _ in range(self._epochs.batch_size)])

    def peek(self, draws: int) -> Batch:
        """Return the rows of the next few draws, without making them. No later result changes them."""
        count = draws * self._epochs.batch_size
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

    def begin_row(self, row: int | None = None) -> Batch:
        """Return the next row, or one that is `untrained`. Until its `end_row`, a resumed run would get it again."""
        with self._lock:
            if row is None:
                row = self._next_row()
            else:
                self._waiting.remove(row)
            self._in_flight.append(row)
        return self._rows.batch([row])

    def end_row(self, prompt: Batch) -> None:
        """Take note that a row has been trained on, or that the run has chosen not to."""
        with self._lock:
            self._in_flight.remove(int(prompt["row"]))

    def untrained(self, row: int) -> Batch | None:
        """Return a row if the checkpoint had it as drawn and not trained, and it has not been handed out since."""
        return self._rows.batch([row]) if row in self._waiting else None

    def state(self) -> dict[str, Any]:
        with self._lock:
            untrained = [*self._in_flight, *self._waiting]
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
