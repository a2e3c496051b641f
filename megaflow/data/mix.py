"""Draw the rows of several data sources in proportion to their weights, whatever their sizes."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from megaflow.config.keys import flatten
from megaflow.config.schema.data import DataConfig
from megaflow.errors import UserError

_KEY = "data.source_weights"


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
