"""Check what a program passes to the sampler or the trainer, so that a mistake raises at once and names its place."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from megaflow.errors import UserError


def as_list(value: Any, name: str, what: str) -> list[Any]:
    """Return the items of a list, tuple, array or generator. `what` describes the items."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise UserError(f"{name} should be a list of {what}, not {value!r:.60}")
    items = list(value)
    if not items:
        raise UserError(f"{name} is empty")
    return items


def as_token_ids(value: Any, name: str, vocab: int) -> Tensor:
    ids = _as_vector(value, name, "token ids")
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise UserError(f"{name} should be a list of token ids, not {value!r:.60}")
    ids = ids.long()
    outside = ids[(ids < 0) | (ids >= vocab)]
    if len(outside):
        raise UserError(f"{name} has the token id {int(outside[0])}, and the model's are from 0 to {vocab - 1}")
    return ids.int()


def as_finite_numbers(value: Any, name: str, length: int) -> Tensor:
    """Return one fp32 number for each of `length` tokens."""
    numbers = _as_vector(value, name, "numbers").float()
    if len(numbers) != length:
        raise UserError(f"{name} should have one number for each of the {length} tokens, not {len(numbers)}")
    if not numbers.isfinite().all():
        raise UserError(f"{name} has a number that is not finite")
    return numbers


def as_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UserError(f"{name} should be a whole number of at least 1, not {value!r:.60}")
    return int(value)


def as_number(value: Any, name: str, least: float, most: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and least <= value <= most):
        bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
        raise UserError(f"{name} should be a number {bounds}, not {value!r:.60}")
    return float(value)


def _as_vector(value: Any, name: str, what: str) -> Tensor:
    """Return a copy, since the caller may change its own list while the call waits in a queue."""
    try:
        vector = torch.as_tensor(value).detach().cpu().clone()
    except (TypeError, ValueError, RuntimeError):
        vector = torch.tensor(0)
    if vector.dim() != 1:
        raise UserError(f"{name} should be a list of {what}, not {value!r:.60}")
    if not len(vector):
        raise UserError(f"{name} is empty")
    return vector
