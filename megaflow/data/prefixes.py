"""Find the prefixes that rows have in common, from their tokens and any routes that are replayed.

Sorted by their tokens, rows come in the order of a depth-first walk of their prefix tree. So a row has no more in
common with any earlier row than with the one just before it, and one number a row describes the whole tree.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megaflow.batch import Batch
from megaflow.data.routes import ROUTES


class Branch(NamedTuple):
    """A sequence in the tree. Its first `shared` tokens are also the first of the branch before it."""

    row: int
    shared: int


def model_inputs(batch: Batch) -> list[np.ndarray]:
    """Return the tokens that a model reads of each row. A response's last token predicts nothing, so it stays out."""
    prompts = [prompt.numpy() for prompt in batch["prompts"].rows()]
    if "responses" not in batch:
        return prompts
    responses = [response.numpy() for response in batch["responses"].rows()]
    return [np.concatenate([prompt, response[:-1]]) for prompt, response in zip(prompts, responses, strict=True)]


def sharing_keys(batch: Batch) -> list[np.ndarray]:
    """Return for each row one value a token, which is equal in two rows only if the token can be computed once.

    That is the token itself, together with its experts if those are replayed.
    """
    inputs = model_inputs(batch)
    if ROUTES not in batch:
        return inputs
    return [_with_routes(tokens, routes.numpy()) for tokens, routes in zip(inputs, batch[ROUTES].rows(), strict=True)]


def _with_routes(tokens: np.ndarray, routes: np.ndarray) -> np.ndarray:
    fields = [("token", np.int32), ("is_replayed", np.bool_), ("route", routes.dtype, routes.shape[1:])]
    records = np.zeros(len(tokens), fields)
    records["token"] = tokens
    records["is_replayed"][: len(routes)] = True
    records["route"][: len(routes)] = routes
    return records.view(f"S{records.itemsize}")


def prefix_tree(sequences: Sequence[np.ndarray], share: bool = True) -> list[Branch]:
    """Return a branch for each sequence, depth first. Without `share` they stay in order, and share nothing."""
    if not share:
        return [Branch(row, 0) for row in range(len(sequences))]
    order = sorted(range(len(sequences)), key=lambda row: sequences[row].tobytes())
    branches = [Branch(row, 0) for row in order[:1]]
    for before, row in itertools.pairwise(order):
        branches.append(Branch(row, common_length(sequences[before], sequences[row])))
    return branches


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many tokens both sequences begin with."""
    shorter = min(len(first), len(second))
    differs = first[:shorter] != second[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


def rows_by_prompt(batch: Batch) -> list[list[int]]:
    found: dict[bytes, list[int]] = {}
    for row, prompt in enumerate(batch["prompts"].rows()):
        found.setdefault(prompt.numpy().tobytes(), []).append(row)
    return list(found.values())
