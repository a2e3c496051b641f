"""Log-probs and entropy from hidden states, a chunk of tokens at a time, over a vocabulary divided among TP ranks."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megaflow.engines.megatron.kernels.products import add_product, product_in_fp32
from megaflow.engines.megatron.kernels.softmax import Targets, Upstream, softmax_gradient, softmax_sums
from megaflow.internals.pytorch import zeros_without_memory

CHUNK_TOKENS = 1024
# Each chunk of a backward pass reads and writes the weight's whole gradient, which a GPU would wait for.
GPU_TRAINING_CHUNK_TOKENS = 4096


class Vocabulary(NamedTuple):
    """This rank's rows of the output weight: `real` tokens from id `first` on, then padding."""

    first: int
    real: int
    group: dist.ProcessGroup


def log_probs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperatures: Tensor,
    vocabulary: Vocabulary,
    keeps_logits: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return both for each token, from logits that are never rounded below fp32.

    The gradient of `hidden` is this rank's part only, to be summed over the TP group. That of `weight` is added
    straight to its `main_grad`, where Megatron keeps it in fp32.
    """
    columns = labels - vocabulary.first
    is_own = (columns >= 0) & (columns < vocabulary.real)
    targets = Targets(temperatures, torch.where(is_own, columns, -1))
    return _Chunked.apply(
        hidden, weight, targets, vocabulary, _chunks(hidden), keeps_logits and torch.is_grad_enabled()
    )


class _Chunked(torch.autograd.Function):
    """Keeps the logits of all chunks, or only of the last. The backward pass computes the others again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Targets,
        vocabulary: Vocabulary,
        chunks: list[slice],
        keeps_all: bool,
    ) -> tuple[Tensor, Tensor]:
        own_sums = hidden.new_empty(4, len(hidden), dtype=torch.float32)
        ctx.logits = []
        for rows in chunks:
            if not keeps_all:
                ctx.logits.clear()
            ctx.logits.append(product_in_fp32(hidden[rows], weight.T))
            own_sums[:, rows] = softmax_sums(ctx.logits[-1], vocabulary.real, targets.of(rows))
        own_peak, mass, moment, chosen = own_sums

        peak = own_peak.clone()
        if vocabulary.group.size() > 1:
            dist.all_reduce(peak, dist.ReduceOp.MAX, vocabulary.group)
        drop = own_peak - peak
        share = drop.exp()
        chosen = torch.where(targets.columns >= 0, chosen - peak, 0)
        sums = torch.stack([mass * share, moment * share + mass * (share * drop), chosen])
        if vocabulary.group.size() > 1:
            dist.all_reduce(sums, group=vocabulary.group)
        mass, moment, chosen = sums
        log_mass = mass.log()
        entropy = log_mass - moment / mass

        ctx.save_for_backward(hidden, peak, log_mass, entropy)
        ctx.weight = weight
        ctx.targets = targets
        ctx.real = vocabulary.real
        ctx.chunks = chunks
        return chosen - log_mass, entropy

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, peak, log_mass, entropy = ctx.saved_tensors
        weight = ctx.weight
        upstream = Upstream(peak, log_mass, entropy, grad_log_probs.contiguous(), grad_entropy.contiguous())
        grad_hidden = torch.empty_like(hidden)
        for rows in reversed(ctx.chunks):
            logits = ctx.logits.pop() if ctx.logits else product_in_fp32(hidden[rows], weight.T)
            gradient = softmax_gradient(logits, ctx.real, ctx.targets.of(rows), upstream.of(rows), weight.dtype)
            del logits
            grad_hidden[rows] = gradient @ weight
            if weight.requires_grad:
                add_product(weight.main_grad, gradient.T, hidden[rows])
            del gradient
        # Megatron's DDP waits for some gradient of each parameter before it reduces that parameter's bucket.
        return grad_hidden, zeros_without_memory(weight) if weight.requires_grad else None, None, None, None, None


def _chunks(hidden: Tensor) -> list[slice]:
    """The last is a full one, since that is the one that is kept."""
    size = GPU_TRAINING_CHUNK_TOKENS if hidden.is_cuda and torch.is_grad_enabled() else CHUNK_TOKENS
    return [slice(max(stop - size, 0), stop) for stop in range(len(hidden), 0, -size)][::-1]
