"""What some losses need of a token's whole distribution, a chunk of tokens at a time, over a divided vocabulary.

No logits are kept: the backward pass computes each chunk's again. As in `logprobs`, the gradient of the hidden states
is this rank's part only, and that of the weight is added straight to its `main_grad`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megaflow.engines.megatron.kernels.products import add_product, product_in_fp32
from megaflow.engines.megatron.logprobs import Vocabulary

CHUNK_TOKENS = 512
_EXCLUDED = -1e20  # finite, so that a probability of 0 times its logit is 0


class Distribution(NamedTuple):
    """Some tokens' distributions over the next token, as what it takes to compute them."""

    hidden: Tensor
    weight: Tensor
    temperatures: Tensor
    vocabulary: Vocabulary

    def chunks(self) -> list[slice]:
        """There is always one, so that a rank without tokens gives results of the right shape."""
        return [slice(first, first + CHUNK_TOKENS) for first in range(0, max(len(self.hidden), 1), CHUNK_TOKENS)]

    def log_probs(self, rows: slice) -> Tensor:
        """Return this rank's columns, in fp32."""
        logits = product_in_fp32(self.hidden[rows], self.weight.T).div_(self.temperatures[rows, None])
        logits[:, self.vocabulary.real :] = _EXCLUDED
        logits -= self.over_ranks(logits.amax(1), dist.ReduceOp.MAX)[:, None]
        return logits.sub_(self.over_ranks(logits.exp().sum(1)).log()[:, None])

    def over_ranks(self, own: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self.vocabulary.group.size() > 1:
            dist.all_reduce(own, operation, self.vocabulary.group)
        return own

    def largest(self, log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the ids and the values of each row's largest log-probs, over all ranks' columns."""
        values, columns = log_probs.topk(min(count, log_probs.shape[1]))
        ids = columns + self.vocabulary.first
        group = self.vocabulary.group
        if group.size() == 1:
            return ids, values
        values, chosen = _side_by_side(values, group).topk(count)
        return _side_by_side(ids, group).gather(1, chosen), values


def _side_by_side(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    parts = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(parts, own, group)
    return torch.cat(parts, 1)


def top_tokens(teacher: Distribution, count: int, among_first: int) -> tuple[Tensor, Tensor]:
    """Return the ids and the log-probs of each token's likeliest successors."""
    results = []
    for rows in teacher.chunks():
        log_probs = teacher.log_probs(rows)
        log_probs[:, max(among_first - teacher.vocabulary.first, 0) :] = _EXCLUDED
        results.append(teacher.largest(log_probs, count))
    ids, values = map(torch.cat, zip(*results, strict=True))
    return ids.int(), values


def sum_of_squares(own: Distribution) -> Tensor:
    """Return the sum of each distribution's squared probabilities."""
    return own.over_ranks(torch.cat([own.log_probs(rows).mul_(2).exp_().sum(1) for rows in own.chunks()]))


def log_probs_at(student: Distribution, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probs of k given ids for each token, and the share of those that are in the student's top k."""
    columns = ids.long() - student.vocabulary.first
    is_own = (columns >= 0) & (columns < student.vocabulary.real)
    columns = columns * is_own
    overlaps = []

    def value(rows: slice) -> Tensor:
        log_probs = student.log_probs(rows)
        given = student.over_ranks(torch.where(is_own[rows], log_probs.gather(1, columns[rows]), 0))
        _, top = student.largest(log_probs, ids.shape[1])
        overlaps.append((given >= top[:, -1:]).float().mean(1))
        return given

    def slope(rows: slice, _: Tensor, upstream: Tensor) -> Tensor:
        gradient = student.log_probs(rows).exp_().mul_(-upstream.sum(1, keepdim=True))
        return gradient.scatter_add_(1, columns[rows], upstream * is_own[rows])

    return _ByChunks.apply(student.hidden, student.weight, student, value, slope), torch.cat(overlaps)


def exact_kl(student: Distribution, teacher: Distribution, is_reverse: bool) -> Tensor:
    """Return each token's KL(teacher || student), or KL(student || teacher) if it `is_reverse`."""

    def value(rows: slice) -> Tensor:
        first, second = (each.log_probs(rows) for each in ((student, teacher) if is_reverse else (teacher, student)))
        log_ratio = second.neg_().add_(first)
        return student.over_ranks(first.exp_().mul_(log_ratio).sum(1))

    def slope(rows: slice, divergence: Tensor, upstream: Tensor) -> Tensor:
        own = student.log_probs(rows)
        teachers = teacher.log_probs(rows)
        if is_reverse:  # p (log p - log q - KL)
            centred = teachers.neg_().add_(own).sub_(divergence[:, None])
            return own.exp_().mul_(centred).mul_(upstream[:, None])
        return own.exp_().sub_(teachers.exp_()).mul_(upstream[:, None])  # p - q

    return _ByChunks.apply(student.hidden, student.weight, student, value, slope)


class _ByChunks(torch.autograd.Function):
    """`value` gives a chunk's results. `slope` gets those and their gradient, and gives that of the scaled logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        student: Distribution,
        value: Callable[[slice], Tensor],
        slope: Callable[[slice, Tensor, Tensor], Tensor],
    ) -> Tensor:
        results = torch.cat([value(rows) for rows in student.chunks()])
        ctx.save_for_backward(results)
        ctx.student = student
        ctx.slope = slope
        return results

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (results,) = ctx.saved_tensors
        hidden, weight, temperatures, _ = ctx.student
        grad_hidden = torch.empty_like(hidden)
        for rows in ctx.student.chunks():
            gradient = ctx.slope(rows, results[rows], upstream[rows]).div_(temperatures[rows, None]).to(weight.dtype)
            grad_hidden[rows] = gradient @ weight
            if weight.requires_grad:
                add_product(weight.main_grad, gradient.T, hidden[rows])
            del gradient  # before the next chunk's
        return grad_hidden, None, None, None, None
