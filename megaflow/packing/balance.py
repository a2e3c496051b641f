"""Deal rows into parts of even cost, keeping rows that share a prefix together.

The same dealing serves data-parallel ranks and micro-batches. It never parts the rows of a pair.
A cost is in tokens. With a `pair_cost`, each pair of a query and a key adds that much, so long rows count for more.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megaflow.batch import ROUTES, Batch
from megaflow.packing.prefixes import prefix_tree, shared_length, sharing_keys

# A shared token is computed once, but attention copies its key and value for each row that reads it. With grouped
# heads, such a copy takes about this much of the memory that a computed token takes.
COPY_COST = 1 / 32
# Rows with different prompts are kept together if they share this much of their length.
_CLOSE_SHARE = 1 / 4


@dataclass(frozen=True)
class PackLimits:
    """The most that one micro-batch may hold."""

    max_tokens: int
    max_rows: int | None = None
    share_prompts: bool = True
    pair_cost: float = 0  # it evens the micro-batches, and does not count against `max_tokens`


class Unit(NamedTuple):
    """A row, or the two rows of a pair. Costs are in tokens, with copies counted at `COPY_COST`."""

    rows: tuple[int, ...]
    tokens: int  # with no copies counted
    cost_alone: float
    cost_after_previous: float
    is_close_to_previous: bool
    pairs: float  # of a query and a key, with nothing shared
    shared_pairs: float  # of those, the ones that the previous unit has too

    def with_attention(self, pair_cost: float) -> "Unit":
        return self._replace(
            cost_alone=self.cost_alone + pair_cost * self.pairs,
            cost_after_previous=self.cost_after_previous + pair_cost * (self.pairs - self.shared_pairs),
        )


@dataclass
class Load:
    """Rows that are computed together. They cost at most `cost`, and less if they share more than was counted."""

    cost: float = 0
    rows: list[int] = field(default_factory=list)
    pairs: float = 0

    def add(self, other: "Load") -> None:
        self.cost += other.cost
        self.rows += other.rows
        self.pairs += other.pairs


def balance(batch: Batch, parts: int, share_prompts: bool = True, pair_cost: float = 0) -> list[list[int]]:
    """Return exactly `parts` lists of rows, some empty if rows are few.

    Rows that share a prefix are parted only where that evens the load.
    """
    if parts == 1:
        return [list(range(len(batch)))]
    units = _units(batch.without(ROUTES), share_prompts)  # the driver does this, and routes would take it long
    units = [unit.with_attention(pair_cost) for unit in units]
    whole = list(_groups(units))
    fair_share = math.ceil(sum(group.cost for group in whole) / parts)
    split = list(_groups(units, pieces_of=fair_share / 2))
    return _rows(min(_deal(whole, parts), _deal(split, parts), _cut_evenly(units, parts), key=_heaviest))


def pack(batch: Batch, limits: PackLimits, at_least: int = 1) -> list[list[int]]:
    """Return as few even micro-batches as keep within the limits, and no fewer than `at_least`."""
    max_tokens = limits.max_tokens
    max_rows = limits.max_rows or len(batch) + 1
    units = _units(batch, limits.share_prompts)
    longest = max((unit.tokens for unit in units), default=0)
    if longest > max_tokens:
        raise ValueError(f"a sequence of {longest} tokens is over the budget of {max_tokens} for a micro-batch")
    groups = list(_groups(units, max_tokens, max_rows))
    count = max(at_least, math.ceil(sum(g.cost for g in groups) / max_tokens), math.ceil(len(batch) / max_rows))
    while True:
        parts = _deal(groups, count)
        if _heaviest(parts) <= max_tokens and all(len(part.rows) <= max_rows for part in parts):
            return _rows(_evened(parts, groups, limits))
        count += 1 + count // 32


def _units(batch: Batch, share: bool) -> list[Unit]:
    """Return the batch's units in the order of their prefix tree. A pair stands where its first row does."""
    prompts = batch["prompts"].lengths
    responses = batch.get("responses", batch["prompts"]).lengths  # before generation, a guess
    inputs = sharing_keys(batch)
    size = 2 if "is_chosen" in batch else 1  # a pair's loss needs both of its rows
    members = list(itertools.batched(range(len(batch)), size))
    units = []
    for branch in prefix_tree([inputs[rows[0]] for rows in members], share):
        rows = members[branch.row]
        within = shared_length(inputs[rows[0]], inputs[rows[1]]) if share and len(rows) == 2 else 0
        tokens = sum(prompts[row] + responses[row] for row in rows) - within
        alone = tokens + COPY_COST * within
        after_previous = alone - (1 - COPY_COST) * branch.shared
        is_close = branch.shared >= max(min(prompts[rows[0]], _CLOSE_SHARE * tokens), 1)
        pairs = (sum((prompts[row] + responses[row]) ** 2 for row in rows) - within**2) / 2
        units.append(Unit(rows, tokens, alone, after_previous, is_close, pairs, branch.shared**2 / 2))
    return units


def _groups(
    units: list[Unit], max_cost: float = math.inf, max_rows: float = math.inf, pieces_of: float = math.inf
) -> Iterator[Load]:
    """Yield runs of close units. A run ends before it would pass a maximum, or once it costs `pieces_of`."""
    group = Load()
    for unit in units:
        has_room = group.cost + unit.cost_after_previous <= max_cost and len(group.rows) + len(unit.rows) <= max_rows
        if group.rows and unit.is_close_to_previous and has_room and group.cost < pieces_of:
            group.add(Load(unit.cost_after_previous, list(unit.rows), unit.pairs - unit.shared_pairs))
            continue
        if group.rows:
            yield group
        # A pair whose tokens fit is never refused.
        group = Load(min(unit.cost_alone, max_cost), list(unit.rows), unit.pairs)
    if group.rows:
        yield group


def _deal(groups: list[Load], count: int) -> list[Load]:
    """Deal the groups into `count` parts: the largest first, each to the lightest part."""
    parts = [Load() for _ in range(count)]
    lightest = [(0.0, index) for index in range(count)]
    for group in sorted(groups, key=lambda group: -group.cost):
        index = lightest[0][1]
        parts[index].add(group)
        heapq.heapreplace(lightest, (parts[index].cost, index))
    return parts


def _evened(parts: list[Load], groups: list[Load], limits: PackLimits) -> list[Load]:
    """Deal the groups again, with attention counted, each to the lightest part that has room.

    The parts stay as they are unless that lightens the heaviest.
    """

    def work(load: Load) -> float:
        return load.cost + limits.pair_cost * load.pairs

    if not limits.pair_cost or len(parts) == 1:
        return parts
    max_rows = limits.max_rows or math.inf
    evened = [Load() for _ in parts]
    # Arrays, since a search through the parts in Python for each group would take the square of their number.
    costs, works, rows = np.zeros((3, len(parts)))
    for group in sorted(groups, key=work, reverse=True):
        has_room = (costs + group.cost <= limits.max_tokens) & (rows + len(group.rows) <= max_rows)
        index = np.where(has_room, works, np.inf).argmin()
        if not has_room[index]:
            return parts
        part = evened[index]
        part.add(group)
        costs[index], works[index], rows[index] = part.cost, work(part), len(part.rows)
    return min(parts, evened, key=lambda loads: max(map(work, loads)))


def _cut_evenly(units: list[Unit], count: int) -> list[Load]:
    """Cut the units into `count` runs, the heaviest as light as can be. This suits rows that all share one prefix."""
    totals = list(itertools.accumulate(unit.cost_after_previous for unit in units))

    def cut(capacity: int) -> list[tuple[int, int]]:
        runs: list[tuple[int, int]] = []
        start = 0
        while start < len(units) and len(runs) <= count:
            room = capacity - units[start].cost_alone
            stop = max(bisect.bisect_right(totals, totals[start] + room), start + 1)
            runs.append((start, stop))
            start = stop
        return runs

    capacities = range(math.ceil(sum(unit.cost_alone for unit in units)) + 1)
    least = bisect.bisect_left(capacities, True, key=lambda capacity: len(cut(capacity)) <= count)
    parts = []
    for start, stop in cut(least):
        cost = units[start].cost_alone + totals[stop - 1] - totals[start]
        parts.append(Load(cost, [row for unit in units[start:stop] for row in unit.rows]))
    return parts + [Load() for _ in range(count - len(parts))]


def _heaviest(parts: list[Load]) -> float:
    return max(part.cost for part in parts)


def _rows(parts: list[Load]) -> list[list[int]]:
    return [sorted(part.rows) for part in parts]
