"""Find the prefixes that rows have in common, from their tokens and any routes that are replayed.

Sorted by their tokens, rows come in the order of a depth-first walk of their prefix tree. So a row has no more in
common with any earlier row than with the one just before it, and one number a row describes the whole tree.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megaflow.batch import ROUTES, Batch

_FIRST_SPAN = 512  # tokens, by which rows are sorted before any further ones are read


class Branch(NamedTuple):
    """A sequence in the tree. Its first `shared` tokens are also the first of the branch before it."""

    row: int
    shared: int


class _Joined:
    """A prompt and its response as one sequence. Only the spans that are asked for are copied."""

    def __init__(self, prompt: np.ndarray, response: np.ndarray) -> None:
        self._prompt = prompt
        self._response = response

    def __len__(self) -> int:
        return len(self._prompt) + len(self._response)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        before = len(self._prompt)
        return np.concatenate(
            [self._prompt[start:stop], self._response[max(start - before, 0) : max(stop - before, 0)]]
        )


type Keys = np.ndarray | _Joined


def model_inputs(batch: Batch) -> list[np.ndarray]:
    """Return the tokens that a model reads of each row. A response's last token predicts nothing, so it stays out."""
    return [row[:] for row in _uncopied_inputs(batch)]


def _uncopied_inputs(batch: Batch) -> Sequence[Keys]:
    prompts = [prompt.numpy() for prompt in batch["prompts"].rows()]
    if not batch.has_responses:
        return prompts
    responses = [response.numpy() for response in batch["responses"].rows()]
    return [_Joined(prompt, response[:-1]) for prompt, response in zip(prompts, responses, strict=True)]


def sharing_keys(batch: Batch) -> Sequence[Keys]:
    """Return for each row one value a token, which is equal in two rows only if the token can be computed once.

    That is the token itself, together with its experts if those are replayed.
    """
    if not batch.has_routes:
        return _uncopied_inputs(batch)
    inputs = model_inputs(batch)
    return [_with_routes(tokens, routes.numpy()) for tokens, routes in zip(inputs, batch[ROUTES].rows(), strict=True)]


def _with_routes(tokens: np.ndarray, routes: np.ndarray) -> np.ndarray:
    fields = [("token", np.int32), ("is_replayed", np.bool_), ("route", routes.dtype, routes.shape[1:])]
    records = np.zeros(len(tokens), fields)
    records["token"] = tokens
    records["is_replayed"][: len(routes)] = True
    records["route"][: len(routes)] = routes
    return records.view(f"S{records.itemsize}")


def prefix_tree(sequences: Sequence[Keys], share: bool = True) -> list[Branch]:
    """Return a branch for each sequence, depth first. Without `share` they stay in order, and share nothing."""
    if not share:
        return [Branch(row, 0) for row in range(len(sequences))]
    order = _sorted_rows(sequences, range(len(sequences)))
    branches = [Branch(row, 0) for row in order[:1]]
    for before, row in itertools.pairwise(order):
        branches.append(Branch(row, shared_length(sequences[before], sequences[row])))
    return branches


def _sorted_rows(sequences: Sequence[Keys], rows: Iterable[int], start: int = 0) -> list[int]:
    """Sort rows by their bytes from `start` on. Most differ early, so a copy of each whole row would be a waste."""
    stop = _end_of_span(start)
    by_span: dict[bytes, list[int]] = {}
    for row in rows:
        by_span.setdefault(sequences[row][start:stop].tobytes(), []).append(row)
    order = []
    for span in sorted(by_span):
        tied = by_span[span]
        if len(tied) > 1 and len(sequences[tied[0]]) >= stop:
            tied = _sorted_rows(sequences, tied, stop)
        order += tied
    return order


def _end_of_span(start: int) -> int:
    return max(4 * start, _FIRST_SPAN)


def shared_length(first: Keys, second: Keys) -> int:
    """Return what `common_length` does, but read no further than the span in which the two differ."""
    shared = 0
    while True:
        stop = _end_of_span(shared)
        shared += common_length(first[shared:stop], second[shared:stop])
        if shared < stop:
            return shared


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many tokens both sequences begin with."""
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.argmax()) if differs.any() else shorter
