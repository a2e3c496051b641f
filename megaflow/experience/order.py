"""Which training rows come next: those of an epoch's order or of a mix, as far as a curriculum takes them."""

import json
import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

from megaflow.config.schema import Config
from megaflow.data.curriculum import Curriculum, PromptResult, curriculum_of
from megaflow.data.examples import Examples
from megaflow.data.mix import Mix, source_weights
from megaflow.data.prompts import Prompts
from megaflow.data.sampler import Sampler
from megaflow.errors import UserError
from megaflow.tracking.console import notice


class RowOrder:
    def __init__(self, rows: Prompts | Examples, config: Config) -> None:
        self._rows = rows
        self._config = config
        data = config.data
        self.sampler = Sampler(len(rows), data.train_batch_size, config.trainer.seed, data.shuffle)
        weights = source_weights(data)
        self._mix = Mix(weights, rows.sources, config.trainer.seed, data.shuffle) if weights else None
        self._offered: deque[int] = deque()  # what is left of a batch in the usual order
        self._learned: dict[str, Any] = {}
        self.curriculum = self._new_curriculum()

    def draw(self) -> list[int]:
        """Return the next batch of rows."""
        choose = self._chosen_row if self.curriculum else self._usual_row
        return [choose() for _ in range(self.sampler.batch_size)]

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
        return self.sampler.state() | {name: value for name, value in further.items() if value}

    def restore(self, state: dict[str, Any]) -> None:
        self.sampler.restore(state)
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
                self.sampler.drawn += 1  # it still counts the epochs
                self._offered.extend(self._mix.next_row() for _ in range(self.sampler.batch_size))
            else:
                self._offered.extend(self.sampler.draw())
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
