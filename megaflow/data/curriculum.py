"""Choose prompts by how the model has done on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from megaflow.config.schema import Config
from megaflow.config.schema.data import REST_SOLVED, DataConfig
from megaflow.data.prompts import Prompts
from megaflow.errors import UserError
from megaflow.user_code import choose


class PromptResult(NamedTuple):
    """How the responses to one prompt did."""

    row: int
    scores: list[float]
    verdicts: list[dict[str, Any]]

    @property
    def is_solved(self) -> bool:
        """Say whether every response is right: its `acc`, or without one its score, is at least 1."""
        accuracies = [verdict.get("acc") for verdict in self.verdicts]
        pairs = zip(accuracies, self.scores, strict=True)
        return all((accuracy if isinstance(accuracy, int | float) else score) >= 1 for accuracy, score in pairs)


class Curriculum(Protocol):
    """It keeps all that it learns in the `state` that it was made with, which checkpoints save."""

    def next_row(self, usual: Callable[[], int]) -> int:
        """Return the number of the row to sample next. Each call of `usual` gives the next in the usual order."""

    def observe(self, results: Sequence[PromptResult]) -> None:
        """Take note of a step's results."""


class RestSolved:
    """A prompt that every response has solved teaches nothing for now, so it misses its next few turns."""

    def __init__(self, rows: Prompts, state: dict[str, Any], config: Config) -> None:
        self._turns = config.data.rest_turns
        self._turns_left: dict[str, int] = state.setdefault("turns_left", {})

    def next_row(self, usual: Callable[[], int]) -> int:
        while True:
            row = usual()
            turns = self._turns_left.pop(str(row), 0)
            if not turns:
                return row
            if turns > 1:
                self._turns_left[str(row)] = turns - 1

    def observe(self, results: Sequence[PromptResult]) -> None:
        self._turns_left.update({str(result.row): self._turns for result in results if result.is_solved})


def curriculum_of(config: DataConfig) -> Callable[[Any, dict[str, Any], Config], Curriculum] | None:
    if config.curriculum is None:
        return None
    kind = choose("data.curriculum", config.curriculum, {REST_SOLVED: RestSolved})
    if not (hasattr(kind, "next_row") and hasattr(kind, "observe")):
        raise UserError(f"data.curriculum={config.curriculum} should be a class with the methods next_row and observe")
    return kind
