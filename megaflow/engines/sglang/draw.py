"""Draw each row's next token from its logits, with its log-prob, in one pass over them.

The vocabulary is cut into blocks. One kernel sums up each block. A second draws a block by its share of the
probability, and then a token within it, each by the largest log-prob plus Gumbel noise. That is the softmax's own
distribution. The noise depends only on a row's seed and position, so no other row has a part in the result.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
MOST_TOKENS = BLOCK**2  # the second kernel holds the blocks' sums as it holds one block
_ROWS = 4  # of a program
_IMPOSSIBLE = tl.constexpr(-1e30)  # finite, so that a block without a possible token has sums too


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return a token for each row of `logits`, and its log-prob at the row's temperature. The rest are vectors."""
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    programs = triton.cdiv(rows, _ROWS)
    sums = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    log_probs = logits.new_empty(rows, dtype=torch.float32)
    shape = rows, logits.stride(0), vocab, blocks, _ROWS, BLOCK
    _sum_up_blocks[programs, blocks](logits, temperatures, sums, *shape, num_warps=4)
    _draw[(programs,)](logits, temperatures, sums, seeds, positions.long(), tokens, log_probs, *shape, num_warps=8)
    return tokens, log_probs


def plain_draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `draw` does, on a CPU."""
    rows = torch.arange(len(logits))
    log_probs = (logits.double() / temperatures[:, None]).log_softmax(1)
    padded = torch.nn.functional.pad(log_probs, (0, -logits.shape[1] % BLOCK), value=-torch.inf)
    blocks = padded.unflatten(1, (-1, BLOCK))
    of_blocks, of_tokens = (-(-((words + 0.5) / 2**32).log()).log() for words in _philox(seeds, positions))
    block = (blocks.logsumexp(2) + of_blocks[:, : blocks.shape[1]]).argmax(1)
    tokens = block * BLOCK + (blocks[rows, block] + of_tokens).argmax(1)
    return tokens.int(), log_probs[rows, tokens].float()


def _philox(seeds: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first two words of Philox 4x32-10 for the counters (column, position, 0, 0), as Triton has it."""
    low = 2**32 - 1
    key = seeds.numpy().astype(np.uint64)[:, None]
    first: np.ndarray = np.arange(BLOCK, dtype=np.uint64)[None, :]
    second = positions.numpy().astype(np.uint64)[:, None]
    third = fourth = np.zeros_like(first)
    for round_ in range(10):
        left = third * 0xCD9E8D57
        right = first * 0xD2511F53
        first = ((left >> 32) ^ second ^ ((key & low) + round_ * 0x9E3779B9)) & low
        third = ((right >> 32) ^ fourth ^ ((key >> 32) + round_ * 0xBB67AE85)) & low
        second = left & low
        fourth = right & low
    return torch.from_numpy(first.astype(np.float64)), torch.from_numpy(second.astype(np.float64))


@triton.jit
def _scaled(logits: tl.tensor, column: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    scaled = tl.load(logits + column, column < VOCAB, other=0).to(tl.float32) / temperature
    return tl.where((column >= VOCAB) | (scaled < _IMPOSSIBLE), _IMPOSSIBLE, scaled)  # a NaN stays one


@triton.jit
def _gumbel(words: tl.tensor) -> tl.tensor:
    """In fp32 the noise's tail would be cut short, and with it the chances of the least likely tokens."""
    return -tl.log(-tl.log((words.to(tl.float64) + 0.5) / 4294967296.0))


@triton.jit(do_not_specialize=["rows", "temperatures"])
def _sum_up_blocks(
    logits: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    rows: int,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store each block's largest logit, and the sum of exp(x) over its logits less that."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    own = tl.minimum(row, rows - 1)  # rows past the end read the last one's numbers, and store nothing
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    scaled = _scaled(logits + own * STRIDE, column, tl.load(temperatures + own), VOCAB)
    peak = tl.max(scaled, 1, keep_dims=True)
    place = sums + 2 * (row * BLOCKS + tl.program_id(1))
    tl.store(place, peak, row < rows)
    tl.store(place + 1, tl.sum(tl.exp(scaled - peak), 1, keep_dims=True), row < rows)


@triton.jit(do_not_specialize=["rows", "temperatures", "seeds", "positions"])
def _draw(
    logits: tl.tensor,
    temperatures: tl.tensor,
    sums: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    rows: int,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    own = tl.minimum(row, rows - 1)
    column = tl.arange(0, COLUMNS)[None, :]
    zeros = tl.zeros((ROWS, COLUMNS), tl.int32)
    position = tl.load(positions + own).to(tl.int32)
    of_blocks, of_tokens, _, _ = tl.philox(tl.load(seeds + own), zeros + column, zeros + position, zeros, zeros)

    place = sums + 2 * (own * BLOCKS + column)
    peaks = tl.load(place, column < BLOCKS, other=_IMPOSSIBLE)
    masses = tl.load(place + 1, column < BLOCKS, other=1)
    peak = tl.max(peaks, 1, keep_dims=True)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak), 1, keep_dims=True))
    block = tl.argmax(peaks - peak + tl.log(masses) + _gumbel(of_blocks), 1, keep_dims=True)

    temperature = tl.load(temperatures + own)
    scaled = _scaled(logits + own * STRIDE, block * COLUMNS + column, temperature, VOCAB)
    token = block * COLUMNS + tl.argmax(scaled - peak + _gumbel(of_tokens), 1, keep_dims=True)
    token = tl.minimum(token, VOCAB - 1)  # among NaNs, any column may win
    tl.store(tokens + row, token, row < rows)
    tl.store(log_probs + row, _scaled(logits + own * STRIDE, token, temperature, VOCAB) - peak - log_mass, row < rows)
