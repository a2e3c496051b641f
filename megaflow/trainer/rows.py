"""From the rows that a program gives the trainer to a batch that the engine takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaflow.algorithms.token_losses import TokenLoss
from megaflow.batch import TEMPERATURE, Batch, Ragged
from megaflow.call_arguments import as_finite_numbers, as_list, as_number, as_token_ids
from megaflow.errors import UserError
from megaflow.sampling.messages import LEAST_TEMPERATURE


class RowLimits(NamedTuple):
    vocab: int
    longest: int  # tokens of a row
    why_longest: str


def batch_of(rows: Any, limits: RowLimits, loss: TokenLoss | None = None) -> Batch:
    """Check the rows and return them as a batch. The first token is the prompt, since nothing predicts it.

    With a `loss`, the batch has that one's columns, and its mask leaves out the tokens whose coefficient is 0.
    """
    rows = as_list(rows, "rows", "dicts")
    for index, row in enumerate(rows):
        _require_fields(row, f"rows[{index}]", loss)
    tokens = [_tokens(row["tokens"], f"rows[{index}]['tokens']", limits) for index, row in enumerate(rows)]
    temperatures = [
        as_number(row.get(TEMPERATURE, 1), f"rows[{index}]['{TEMPERATURE}']", LEAST_TEMPERATURE)
        for index, row in enumerate(rows)
    ]

    def by_token(field: str) -> Ragged:
        names = (f"rows[{index}][{field!r}]" for index in range(len(rows)))
        return _after_first(list(map(as_finite_numbers, (row[field] for row in rows), names, map(len, tokens))))

    responses = _after_first(tokens)
    batch = Batch(
        prompts=Ragged(torch.cat([ids[:1] for ids in tokens]), [1] * len(tokens)),
        responses=responses,
        response_mask=responses.like(torch.ones(len(responses.values), dtype=torch.bool)),
        temperature=torch.tensor(temperatures),
    )
    if loss is None:
        return batch
    coefficients = by_token(loss.coefficient)
    batch = batch.join(coefficients=coefficients, response_mask=coefficients.like(coefficients.values != 0))
    if loss.needs_old_log_probs:
        batch = batch.join(old_log_probs=by_token("log_probs"))
    return batch


def _require_fields(row: Any, name: str, loss: TokenLoss | None) -> None:
    if not isinstance(row, Mapping) or "tokens" not in row:
        raise UserError(f"{name} should be a dict with 'tokens', not {row!r:.60}")
    if loss is None:
        return
    needed = ["tokens", loss.coefficient]
    if loss.needs_old_log_probs:  # a ratio of log-probs at two temperatures would be wrong in silence
        needed += ["log_probs", TEMPERATURE]
    if missing := [field for field in needed if field not in row]:
        raise UserError(f"{name} has no {missing[0]!r}; this loss needs {', '.join(map(repr, needed))}")
    if unread := [field for field in row if field not in (*needed, TEMPERATURE)]:
        raise UserError(f"{name} has {unread[0]!r}, which this loss would not read")


def _tokens(value: Any, name: str, limits: RowLimits) -> Tensor:
    ids = as_token_ids(value, name, limits.vocab)
    if len(ids) < 2:
        raise UserError(f"{name} should have at least 2 tokens, since the first has no log-prob")
    if len(ids) > limits.longest:
        raise UserError(f"{name} has {len(ids)} tokens, over {limits.why_longest}")
    return ids


def _after_first(rows: list[Tensor]) -> Ragged:
    return Ragged(torch.cat([row[1:] for row in rows]), [len(row) - 1 for row in rows])
