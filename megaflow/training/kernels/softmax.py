"""The two passes over a chunk of fp32 logits: one sums them up for the softmax, and one gives their gradient.

Of the logits' columns, only the first `real` are tokens. The rest pad the vocabulary, and get no probability.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_EXCLUDED = tl.constexpr(-1e20)  # finite, so that a probability of 0 times its logit is 0
_BLOCK = 4096


class Targets(NamedTuple):
    """Each row's temperature, and its label's column, which is -1 where another rank holds that column."""

    temperatures: Tensor
    columns: Tensor


class Upstream(NamedTuple):
    """What the gradient needs of each row. A log-prob is a scaled logit, less `peak`, less `log_mass`."""

    peak: Tensor
    log_mass: Tensor
    entropy: Tensor
    grad_log_probs: Tensor
    grad_entropy: Tensor


def softmax_sums(logits: Tensor, real: int, targets: Targets) -> Tensor:
    """Return four numbers for each row of logits over its temperature, as a matrix of [4, rows].

    They are the largest logit; the sums of exp(x) and of x exp(x), where x is a logit less that largest; and the
    label's logit, or 0 if it is not here.
    """
    if not logits.is_cuda:
        return plain_softmax_sums(logits, real, targets)
    sums = logits.new_empty(len(logits), 4)
    _sum_up[(len(logits),)](logits, *targets, sums, logits.shape[1], real, _BLOCK, num_warps=8)
    return sums.T


def softmax_gradient(logits: Tensor, real: int, targets: Targets, upstream: Upstream, dtype: torch.dtype) -> Tensor:
    """Return the gradient of the logits, in `dtype`."""
    if not logits.is_cuda:
        return plain_softmax_gradient(logits, real, targets, upstream, dtype)
    gradient = torch.empty_like(logits, dtype=dtype)
    rows, width = logits.shape
    grid = rows, triton.cdiv(width, _BLOCK)
    _differentiate[grid](logits, *targets, *upstream, gradient, width, real, _BLOCK, num_warps=8)
    return gradient


def plain_softmax_sums(logits: Tensor, real: int, targets: Targets) -> Tensor:
    scaled = _scaled(logits, real, targets)
    chosen = scaled.gather(1, targets.columns.clamp(min=0)[:, None])[:, 0]
    peak = scaled.amax(1)
    exponentials = scaled.sub_(peak[:, None]).exp()
    mass = exponentials.sum(1)
    moment = exponentials.mul_(scaled).sum(1)
    return torch.stack([peak, mass, moment, torch.where(targets.columns >= 0, chosen, 0)])


def plain_softmax_gradient(
    logits: Tensor, real: int, targets: Targets, upstream: Upstream, dtype: torch.dtype
) -> Tensor:
    temperatures = targets.temperatures[:, None]
    grad_label = upstream.grad_log_probs[:, None] / temperatures
    log_probs = _scaled(logits, real, targets).sub_(upstream.peak[:, None]).sub_(upstream.log_mass[:, None])
    gradient = log_probs.exp()
    # d entropy / d logit = -p (log p + entropy)
    log_probs.add_(upstream.entropy[:, None]).mul_(-upstream.grad_entropy[:, None] / temperatures)
    gradient.mul_(log_probs.sub_(grad_label))
    columns = targets.columns[:, None]
    return gradient.scatter_add_(1, columns.clamp(min=0), grad_label * (columns >= 0)).to(dtype)


def _scaled(logits: Tensor, real: int, targets: Targets) -> Tensor:
    scaled = logits / targets.temperatures[:, None]
    scaled[:, real:] = _EXCLUDED.value
    return scaled


@triton.jit
def _sum_up(
    logits: tl.tensor,
    temperatures: tl.tensor,
    columns: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Read one row once. Whenever a larger logit turns up, the sums so far are moved to it."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    scale = 1 / tl.load(temperatures + row)
    peak = tl.full((), _EXCLUDED, tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    moment = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        at = first + tl.arange(0, BLOCK)
        scaled = tl.where(at < REAL, tl.load(logits + at, at < WIDTH, other=0) * scale, _EXCLUDED)
        new_peak = tl.maximum(peak, tl.max(scaled))
        drop = peak - new_peak
        share = tl.exp(drop)
        shifted = scaled - new_peak
        exponentials = tl.exp(shifted)
        moment = moment * share + mass * (share * drop) + exponentials * shifted
        mass = mass * share + exponentials
        peak = new_peak
    column = tl.load(columns + row)
    tl.store(sums + 4 * row, peak)
    tl.store(sums + 4 * row + 1, tl.sum(mass))
    tl.store(sums + 4 * row + 2, tl.sum(moment))
    tl.store(sums + 4 * row + 3, tl.load(logits + column, column >= 0, other=0) * scale)


@triton.jit
def _differentiate(
    logits: tl.tensor,
    temperatures: tl.tensor,
    columns: tl.tensor,
    peak: tl.tensor,
    log_mass: tl.tensor,
    entropy: tl.tensor,
    grad_log_probs: tl.tensor,
    grad_entropy: tl.tensor,
    gradient: tl.tensor,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scale = 1 / tl.load(temperatures + row)
    scaled = tl.where(at < REAL, tl.load(logits + row * WIDTH + at, at < WIDTH, other=0) * scale, _EXCLUDED)
    log_probs = scaled - tl.load(peak + row) - tl.load(log_mass + row)
    grad_label = tl.load(grad_log_probs + row)
    pull = grad_label + tl.load(grad_entropy + row) * (log_probs + tl.load(entropy + row))
    result = tl.where(at == tl.load(columns + row), grad_label, 0) - tl.exp(log_probs) * pull
    tl.store(gradient + row * WIDTH + at, result * scale, at < WIDTH)
