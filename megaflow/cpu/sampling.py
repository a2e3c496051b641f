"""Seeded sampling on a CPU."""

import hashlib

import torch
from torch import Tensor


def sample_with_seed(probabilities: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Return a column of tokens. A row's draw depends on its probabilities, its seed and its position alone.

    The largest probability over its exponential noise wins. Unlike a search in a cumulative sum, that is seldom changed
    by the rounding that differs between layouts. The probabilities need not add up to 1.
    """
    noise = _exponential_noise(seeds, positions, probabilities.shape[1])
    scores = torch.div(probabilities, noise, out=noise)
    return torch.from_numpy(scores.numpy().argmax(1, keepdims=True))  # in a tenth of PyTorch's time


def _exponential_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    uniform = torch.empty(len(seeds), count, dtype=torch.float32)
    generator = torch.Generator()
    for row, key in zip(uniform, zip(seeds.tolist(), positions.tolist(), strict=True), strict=True):
        generator.manual_seed(int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()))
        row.uniform_(generator=generator)
    # Infinite noise would make the only possible token tie with the impossible ones.
    return uniform.clamp_(min=torch.finfo(uniform.dtype).tiny).log_().neg_()
