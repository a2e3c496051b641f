"""Deal rows into parts of even token counts, keeping rows that share a prompt together.

The same dealing serves data-parallel ranks, rollout replicas and micro-batches. It never parts the rows of a pair.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from megaflow.batch import Batch


@dataclass(frozen=True)
class PackLimits:
    """The most that one micro-batch may hold."""

    max_tokens: int
    max_rows: int | None = None
    share_prompts: bool = True


@dataclass
class Group:
    """Rows with the same prompt, whose tokens count once."""

    tokens: int
    rows: list[int] = field(default_factory=list)


def rows_by_prompt(batch: Batch, share_prompts: bool = True) -> list[list[int]]:
    if not share_prompts:
        return [[row] for row in range(len(batch))]
    found: dict[bytes, list[int]] = {}
    for row, prompt in enumerate(batch["prompts"].rows()):
        found.setdefault(prompt.numpy().tobytes(), []).append(row)
    return list(found.values())


def balance(batch: Batch, parts: int, share_prompts: bool = True) -> list[list[int]]:
    """Return exactly `parts` lists of rows, some empty if rows are few.

    A group splits only where that evens the load.
    """
    if parts == 1:
        return [list(range(len(batch)))]
    whole = list(_groups(batch, share_prompts))
    fair_share = math.ceil(sum(group.tokens for group in whole) / parts)
    split = list(_groups(batch, share_prompts, pieces_of=fair_share / 2))
    return _rows(min(_deal(whole, parts), _deal(split, parts), key=_heaviest))


def pack(batch: Batch, limits: PackLimits, at_least: int = 1) -> list[list[int]]:
    """Return as few even micro-batches as keep within the limits, and no fewer than `at_least`."""
    max_tokens = limits.max_tokens
    max_rows = limits.max_rows or len(batch) + 1
    groups = list(_groups(batch, limits.share_prompts, max_tokens, max_rows))
    if (longest := max((group.tokens for group in groups), default=0)) > max_tokens:
        raise ValueError(f"a sequence of {longest} tokens is over the budget of {max_tokens} for a micro-batch")
    count = max(at_least, math.ceil(sum(g.tokens for g in groups) / max_tokens), math.ceil(len(batch) / max_rows))
    while True:
        parts = _deal(groups, count)
        if _heaviest(parts) <= max_tokens and all(len(part.rows) <= max_rows for part in parts):
            return _rows(parts)
        count += 1 + count // 32


def _groups(
    batch: Batch, share: bool, max_tokens: float = math.inf, max_rows: float = math.inf, pieces_of: float = math.inf
) -> Iterator[Group]:
    """Yield groups of rows. A group ends before it would pass a maximum, or once it has reached `pieces_of` tokens."""
    prompts = batch["prompts"].lengths
    responses = batch["responses"].lengths if "responses" in batch else prompts  # before generation, a guess
    size = 2 if "is_chosen" in batch else 1  # a pair's loss needs both of its rows
    units = itertools.batched(range(len(batch)), size)
    for rows in rows_by_prompt(batch) if share else map(list, units):
        shared = prompts[rows[0]] * (1 if share else size)
        group = Group(shared)
        for unit in itertools.batched(rows, size):
            tokens = sum(responses[row] for row in unit)
            is_full = group.tokens >= pieces_of or len(group.rows) + size > max_rows
            if group.rows and (is_full or group.tokens + tokens > max_tokens):
                yield group
                group = Group(shared)
            group.tokens += tokens
            group.rows += unit
        yield group


def _deal(groups: list[Group], count: int) -> list[Group]:
    """Largest first, each to the lightest part."""
    parts = [Group(0) for _ in range(count)]
    lightest = [(0, index) for index in range(count)]
    for group in sorted(groups, key=lambda group: -group.tokens):
        index = lightest[0][1]
        parts[index].tokens += group.tokens
        parts[index].rows += group.rows
        heapq.heapreplace(lightest, (parts[index].tokens, index))
    return parts


def _heaviest(parts: list[Group]) -> int:
    return max(part.tokens for part in parts)


def _rows(parts: list[Group]) -> list[list[int]]:
    return [sorted(part.rows) for part in parts]
