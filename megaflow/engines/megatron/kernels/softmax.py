"""The two passes over a chunk of fp32 logits: one sums them up for the softmax, and one gives their gradient.

Of the logits' columns, only the first `real` are tokens. The rest pad the vocabulary, and get no probability.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megaflow.engines.megatron.kernels.tiles import KernelTile

_EXCLUDED = tl.constexpr(-1e20)  # finite, so that a probability of 0 times its logit is 0
_TILE_ELEMENTS = 4096


class Targets(NamedTuple):
    """Each row's temperature, and its label's column, which is -1 where another rank holds that column."""

    temperatures: Tensor
    columns: Tensor

    def of(self, rows: slice) -> "Targets":
        return Targets(*(column[rows] for column in self))


class Upstream(NamedTuple):
    """What the gradient needs of each row. A log-prob is a scaled logit, less `peak`, less `log_mass`."""

    peak: Tensor
    log_mass: Tensor
    entropy: Tensor
    grad_log_probs: Tensor
    grad_entropy: Tensor

    def of(self, rows: slice) -> "Upstream":
        return Upstream(*(column[rows] for column in self))


def softmax_sums(logits: Tensor, real: int, targets: Targets) -> Tensor:
    """Return four numbers for each row of logits over its temperature, as a matrix of [4, rows].

    They are the largest logit; the sums of exp(x) and of x exp(x), where x is a logit less that largest; and the
    label's logit, or 0 if it is not here.
    """
    if not logits.is_cuda:
        return plain_softmax_sums(logits, real, targets)
    rows, width = logits.shape
    sums = logits.new_empty(rows, 4)
    tile = KernelTile.of(width, _TILE_ELEMENTS)
    _sum_up[tile.grid(rows)](logits, *targets, sums, rows, width, real, *tile, num_warps=8)
    return sums.T


def softmax_gradient(logits: Tensor, real: int, targets: Targets, upstream: Upstream, dtype: torch.dtype) -> Tensor:
    """Return the gradient of the logits, in `dtype`."""
    if not logits.is_cuda:
        return plain_softmax_gradient(logits, real, targets, upstream, dtype)
    gradient = torch.empty_like(logits, dtype=dtype)
    rows, width = logits.shape
    tile = KernelTile.of(width, _TILE_ELEMENTS)
    _differentiate[tile.grid(rows, width)](logits, *targets, *upstream, gradient, rows, width, real, *tile, num_warps=8)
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


# A chunk may start anywhere in these vectors, and Triton would compile anew for each alignment.
_PER_ROW = ["temperatures", "columns", "peak", "log_mass", "entropy", "grad_log_probs", "grad_entropy"]


@triton.jit(do_not_specialize=["rows", *_PER_ROW])
def _sum_up(
    logits: tl.tensor,
    temperatures: tl.tensor,
    columns: tl.tensor,
    sums: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Read each row once. Whenever a larger logit turns up, the sums so far are moved to it."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < rows
    scale = 1 / tl.load(temperatures + row, is_row, other=1)
    peak = tl.full((ROWS, 1), _EXCLUDED, tl.float32)
    mass = tl.zeros((ROWS, COLUMNS), tl.float32)
    moment = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        scaled = tl.load(logits + row * WIDTH + column, is_row & (column < WIDTH), other=0) * scale
        scaled = tl.where(column < REAL, scaled, _EXCLUDED)
        new_peak = tl.maximum(peak, tl.max(scaled, 1, keep_dims=True))
        drop = peak - new_peak
        share = tl.exp(drop)
        shifted = scaled - new_peak
        exponentials = tl.exp(shifted)
        moment = moment * share + mass * (share * drop) + exponentials * shifted
        mass = mass * share + exponentials
        peak = new_peak
    label = tl.load(columns + row, is_row, other=-1)
    tl.store(sums + 4 * row, peak, is_row)
    tl.store(sums + 4 * row + 1, tl.sum(mass, 1, keep_dims=True), is_row)
    tl.store(sums + 4 * row + 2, tl.sum(moment, 1, keep_dims=True), is_row)
    tl.store(sums + 4 * row + 3, tl.load(logits + row * WIDTH + label, label >= 0, other=0) * scale, is_row)


@triton.jit(do_not_specialize=["rows", *_PER_ROW])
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
    rows: int,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    own = tl.minimum(row, rows - 1)  # rows past the end read the last one's numbers, and store nothing
    scale = 1 / tl.load(temperatures + own)
    scaled = tl.where(column < REAL, tl.load(logits + own * WIDTH + column, column < WIDTH, other=0) * scale, _EXCLUDED)
    log_probs = scaled - tl.load(peak + own) - tl.load(log_mass + own)
    grad_label = tl.load(grad_log_probs + own)
    pull = grad_label + tl.load(grad_entropy + own) * (log_probs + tl.load(entropy + own))
    result = tl.where(column == tl.load(columns + own), grad_label, 0) - tl.exp(log_probs) * pull
    tl.store(gradient + row * WIDTH + column, result * scale, is_inside)
