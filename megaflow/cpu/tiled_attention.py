"""Attention over a tree of short sequences on a CPU, where a call of SDPA for each branch would be mostly overhead."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

LONGEST_PATH = 128  # beyond this, the scores that are kept for the backward pass would outweigh a layer's activations
_TILE_TOKENS = 16


class TiledAttention:
    """Plain matrix products over tiles of neighbouring tokens. Tensors are [tokens, heads, head size].

    A tree is laid out depth first. So all that a tile's tokens see is the tile itself, and the path to its first token.
    """

    def __init__(self, paths: list[np.ndarray]) -> None:
        """`paths` has, for each token, the indices of those that it sees."""
        self._tokens = len(paths)
        paths = paths + paths[-1:] * (-len(paths) % _TILE_TOKENS)
        tiles = [paths[first : first + _TILE_TOKENS] for first in range(0, len(paths), _TILE_TOKENS)]
        seen = [np.unique(np.concatenate(tile)) for tile in tiles]
        width = max(map(len, seen))
        mask = np.full((len(tiles), _TILE_TOKENS, width), -math.inf, np.float32)
        for tile, keys, rows in zip(tiles, seen, mask, strict=True):
            for path, row in zip(tile, rows, strict=True):
                row[keys.searchsorted(path)] = 0
        self._mask = torch.from_numpy(mask)
        self._keys = torch.from_numpy(np.stack([keys.take(np.arange(width), mode="clip") for keys in seen]))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
        tiles, width = self._keys.shape
        heads = key.shape[1]
        rows = (self._keys[:, None] * heads + torch.arange(heads)[:, None]).flatten()
        key, value = (part.flatten(0, 1).index_select(0, rows).view(tiles, heads, width, -1) for part in (key, value))

        # The query heads that share a KV head are further rows of its tile.
        size = query.shape[-1]
        scaled = query * (size**-0.5 if scale is None else scale)
        padded = pad(scaled, (0, 0, 0, 0, 0, tiles * _TILE_TOKENS - self._tokens))
        grouped = padded.reshape(tiles, _TILE_TOKENS, heads, -1, size).transpose(1, 2)
        scores = (grouped.flatten(2, 3) @ key.mT).view(*grouped.shape[:-1], width)
        weights = (scores + self._mask[:, None, :, None]).softmax(-1)
        attended = (weights.flatten(2, 3) @ value).unflatten(2, (_TILE_TOKENS, -1))
        return attended.transpose(1, 2).flatten(0, 1).flatten(1, 2)[: self._tokens]
