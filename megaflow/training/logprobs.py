"""Log-probs and entropy from hidden states, a chunk of tokens at a time, over a vocabulary divided among TP ranks."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megaflow.cpu.products import product

CHUNK_TOKENS = 1024
_EXCLUDED = -1e20  # finite, so that a probability of 0 times its logit is 0


class Vocabulary(NamedTuple):
    """This rank's rows of the output weight: `real` tokens from id `first` on, then padding."""

    first: int
    real: int
    group: dist.ProcessGroup


def log_probs_and_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float | Tensor, vocabulary: Vocabulary
) -> tuple[Tensor, Tensor]:
    """Both in fp32. The gradient of `hidden` is this rank's part only, to be summed over the TP group.

    The temperature is one for all, or a column with one for each token.
    """
    return _Chunked.apply(hidden, weight, labels, temperature, vocabulary)


class _Chunked(torch.autograd.Function):
    """Keeps no logits but the last chunk's. The backward pass computes the others again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float | Tensor, vocabulary: Vocabulary
    ) -> tuple[Tensor, Tensor]:
        is_own = (labels >= vocabulary.first) & (labels < vocabulary.first + vocabulary.real)
        columns = torch.where(is_own, labels - vocabulary.first, 0)[:, None]
        # For each token, over this rank's columns: the largest logit; the sums of exp(x) and x exp(x), where x is a
        # logit less that largest; and the label's logit.
        peak, mass, moment, chosen = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        ctx.last_logits = None
        for rows in _chunks(len(hidden)):
            ctx.last_logits = None
            ctx.last_logits = logits = _logits(hidden, rows, weight, temperature, vocabulary)
            chosen[rows] = logits.gather(1, columns[rows])[:, 0]
            peak[rows] = logits.amax(1)
            exponentials = logits.sub_(peak[rows, None]).exp()
            mass[rows] = exponentials.sum(1)
            moment[rows] = exponentials.mul_(logits).sum(1)
            del logits, exponentials

        top = peak.clone()
        if vocabulary.group.size() > 1:
            dist.all_reduce(top, dist.ReduceOp.MAX, vocabulary.group)
        drop = peak - top
        share = drop.exp()
        sums = torch.stack([mass * share, moment * share + mass * (share * drop), torch.where(is_own, chosen - top, 0)])
        if vocabulary.group.size() > 1:
            dist.all_reduce(sums, group=vocabulary.group)
        log_mass = sums[0].log()
        entropy = log_mass - sums[1] / sums[0]

        ctx.save_for_backward(hidden, weight, columns, is_own, peak, drop - log_mass, entropy)
        ctx.temperature, ctx.vocabulary = temperature, vocabulary
        ctx.set_materialize_grads(False)
        return sums[2] - log_mass, entropy

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, is_own, peak, shift, entropy = ctx.saved_tensors
        grad_label = (torch.zeros_like(peak) if grad_log_probs is None else grad_log_probs)[:, None] / ctx.temperature
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows in reversed(_chunks(len(hidden))):
            shifted, ctx.last_logits = ctx.last_logits, None
            if shifted is None:
                shifted = _logits(hidden, rows, weight, ctx.temperature, ctx.vocabulary).sub_(peak[rows, None])
            log_probs = shifted.add_(shift[rows, None])
            if grad_entropy is None:
                grad = log_probs.exp_().mul_(-grad_label[rows])
            else:  # d entropy / d logit = -p (log p + entropy)
                grad = log_probs.exp()
                log_probs.add_(entropy[rows, None]).mul_((-grad_entropy[:, None] / ctx.temperature)[rows])
                grad.mul_(log_probs.sub_(grad_label[rows]))
            grad = grad.scatter_add_(1, columns[rows], grad_label[rows] * is_own[rows, None]).to(weight.dtype)
            grad_hidden[rows] = product(grad, weight)
            if weight.dtype == torch.float32:
                grad_weight.addmm_(grad.T, hidden[rows])
            else:
                grad_weight += grad.T @ hidden[rows]
            del shifted, log_probs, grad
        return grad_hidden, grad_weight.to(weight.dtype), None, None, None


def _chunks(tokens: int) -> list[slice]:
    """The last is a full one, since that is the one that is kept."""
    return [slice(max(stop - CHUNK_TOKENS, 0), stop) for stop in range(tokens, 0, -CHUNK_TOKENS)][::-1]


def _logits(hidden: Tensor, rows: slice, weight: Tensor, temperature: float | Tensor, vocabulary: Vocabulary) -> Tensor:
    logits = product(hidden[rows], weight.T).float()
    if isinstance(temperature, Tensor):
        logits /= temperature[rows]
    elif temperature != 1:
        logits /= temperature
    logits[:, vocabulary.real :] = _EXCLUDED
    return logits
