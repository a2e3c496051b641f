"""The order in which training rows are used: by epochs, mixed from several sources, or by a curriculum."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from megaflow.config.keys import flatten
from megaflow.config.schema import Config
from megaflow.config.schema.data import REST_SOLVED, DataConfig
from megaflow.data.prompts import Prompts
from megaflow.errors import UserError
from megaflow.user_code import choose

_KEY = "data.source_weights"


@dataclass
class EpochOrder:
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


def source_weights(config: DataConfig) -> dict[str, Fraction]:
    """Return each source's weight. The config has cut a name with dots into sections, which are joined again here."""
    weights = {}
    for key, weight in flatten(_KEY, config.source_weights) if config.source_weights else ():
        if type(weight) not in (int, float) or not 0 <= weight < math.inf:
            raise UserError(f"{key}={weight} should be a number of at least 0")
        weights[key.removeprefix(f"{_KEY}.")] = Fraction(str(weight))
    if weights and not any(weights.values()):
        raise UserError(f"{_KEY} should give some source a weight above 0")
    return weights


def weight_faults(weights: Mapping[str, Fraction], sources: Sequence[str]) -> Iterator[str]:
    present = dict.fromkeys(sources)
    if absent := [name for name, weight in weights.items() if weight and name not in present]:
        yield f"{_KEY} has {_listed(absent)}, but the training rows' data sources are {_listed(list(present))}"
    elif unweighted := [name for name in present if name not in weights]:
        yield f"{_KEY} lacks the data source(s) {_listed(unweighted)}; a weight of 0 leaves one out"


class Mix:
    """Each row comes from the source that is furthest behind its share. A source that runs out starts over."""

    def __init__(self, weights: Mapping[str, Fraction], sources: Sequence[str], seed: int, shuffle: bool) -> None:
        total = sum(weights.values())
        scale = math.lcm(*((weight / total).denominator for weight in weights.values()))
        # Whole numbers, so that no rounding adds up over a run.
        self._weights = {name: int(weights[name] / total * scale) for name in sorted(weights) if weights[name]}
        self._total = scale
        self._rows: dict[str, list[int]] = defaultdict(list)
        for row, source in enumerate(sources):
            self._rows[source].append(row)
        self._seed = seed
        self._shuffle = shuffle
        self._owed = dict.fromkeys(self._weights, 0)
        self._used = dict.fromkeys(self._weights, 0)
        self._orders: dict[str, Sequence[int]] = {}  # of each source's present pass

    def next_row(self) -> int:
        for name, weight in self._weights.items():
            self._owed[name] += weight
        source = max(self._owed, key=self._owed.__getitem__)
        self._owed[source] -= self._total
        passes, place = divmod(self._used[source], len(self._rows[source]))
        if place == 0 or source not in self._orders:
            self._orders[source] = self._order(source, passes)
        self._used[source] += 1
        return self._orders[source][place]

    def state(self) -> dict[str, Any]:
        return {"weights": dict(self._weights), "owed": dict(self._owed), "used": dict(self._used)}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on in each source from where it was. New weights hold from here on, and make up for nothing."""
        self._used |= state["used"]
        if state["weights"] == self._weights:
            self._owed = {name: state["owed"][name] for name in self._weights}
        self._orders.clear()

    def _order(self, source: str, passes: int) -> list[int]:
        if not self._shuffle:
            return self._rows[source]
        generator = np.random.default_rng([self._seed, passes, zlib.crc32(source.encode(errors="replace"))])
        return generator.permutation(self._rows[source]).tolist()


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:20]) + (" and more" if len(names) > 20 else "")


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
