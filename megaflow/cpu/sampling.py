"""Seeded sampling on a CPU, where making a random number for each token of a vocabulary would take longest."""

import hashlib

import torch
from torch import Tensor
from torch.nn.functional import pad

_BLOCK_TOKENS = 512


def sample_with_seed(probabilities: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Return a column of tokens. A row's draw depends on its probabilities, its seed and its position alone.

    A block of tokens is drawn by its total probability, and then a token of that block. In both draws, the largest
    probability over its exponential noise wins. Unlike a search in a cumulative sum, that is seldom changed by the
    rounding that differs between layouts. The probabilities need not add up to 1.
    """
    if filler := -probabilities.shape[1] % _BLOCK_TOKENS:
        probabilities = pad(probabilities, (0, filler))
    by_block = probabilities.unflatten(1, (-1, _BLOCK_TOKENS))
    noise = _exponential_noise(seeds, positions, _BLOCK_TOKENS + by_block.shape[1])
    of_tokens, of_blocks = noise.tensor_split([_BLOCK_TOKENS], 1)
    blocks = (by_block.sum(2) / of_blocks).argmax(1)
    within = (by_block[torch.arange(len(blocks)), blocks] / of_tokens).argmax(1)
    return (blocks * _BLOCK_TOKENS + within)[:, None]


def _exponential_noise(seeds: Tensor, positions: Tensor, count: int) -> Tensor:
    uniform = torch.empty(len(seeds), count, dtype=torch.float32)
    generator = torch.Generator()
    for row, key in zip(uniform, zip(seeds.tolist(), positions.tolist(), strict=True), strict=True):
        generator.manual_seed(int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()))
        row.uniform_(generator=generator)
    # Infinite noise would make the only possible token tie with the impossible ones.
    return -uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log()
