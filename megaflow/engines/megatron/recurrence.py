"""A recurrent layer's way through a pack. A branch starts from the state that its prefix has at the branching point."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaflow.batch import moved
from megaflow.engines.megatron.kernels import delta_rule
from megaflow.engines.megatron.kernels.copies import Copies
from megaflow.engines.megatron.packing import Segment


class TokenRun(NamedTuple):
    """Consecutive tokens of the pack, from none of which but the last a branch starts."""

    tokens: np.ndarray
    parent: int  # the place in the level before of the run that it continues


class Level(NamedTuple):
    """Runs that go through the kernel together."""

    size: int  # in rows, with any padding
    bounds: tuple[Tensor, Tensor]  # of its runs among those rows, on the device and on the host
    parents: Copies | None


class Recurrence:
    """Each token is computed once. Tensors have the pack's tokens along their first axis."""

    def __init__(self, segments: list[Segment], taps: int, dtype: torch.dtype, device: torch.device) -> None:
        tokens = sum(segment.length for segment in segments)
        self._lay_out_convolution(segments, taps, tokens, device)
        self._is_fused = delta_rule.has_fused_kernel(dtype, device)
        self._levels: list[Level] = []
        rows = []
        parents = 0
        for runs in _levels_of(segments, None if self._is_fused else delta_rule.PLAIN_CHUNK_TOKENS):
            # The plain kernel takes runs of one length. A row of zeros, which follows the pack, changes no state.
            longest = 0 if self._is_fused else max(len(run.tokens) for run in runs)
            padded = [np.r_[run.tokens, np.full(max(longest - len(run.tokens), 0), tokens)] for run in runs]
            bounds = torch.tensor([0, *map(len, padded)]).cumsum(0)
            sources = moved(torch.tensor([run.parent for run in runs]), device)
            copies = Copies.of(sources, parents) if parents else None
            self._levels.append(Level(int(bounds[-1]), (moved(bounds, device), bounds), copies))
            rows += padded
            parents = len(runs)
        order = np.concatenate(rows)
        self._order = moved(torch.from_numpy(order), device)
        self._back = moved(torch.from_numpy(order.argsort()[:tokens]), device)

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Mix each channel with its values at the tokens before, in the token's own sequence. The result is in fp32."""
        led = self._with_leads.spread(_with_zero_row(inputs)).float()
        taps = weight.float().unbind(1)
        length = len(led) - len(taps) + 1
        mixed = led[:length] * taps[0]
        for shift, tap in enumerate(taps[1:], 1):
            mixed = torch.addcmul(mixed, led[shift : shift + length], tap)
        return mixed.index_select(0, self._own_tokens)

    def delta_rule(self, *inputs: Tensor) -> Tensor:
        """Take the query, key, value, log of the decay and beta of each token, and return its output."""
        sizes = [level.size for level in self._levels]
        by_level = [_with_zero_row(tensor).index_select(0, self._order).split(sizes) for tensor in inputs]
        kernel = delta_rule.fused if self._is_fused else delta_rule.plain
        states = None
        outputs = []
        for level, *own in zip(self._levels, *by_level, strict=True):
            if level.parents is not None and states is not None:
                states = level.parents.spread(states)
            output, states = kernel(delta_rule.TokenInputs(*own), states, level.bounds)
            outputs.append(output)
        return torch.cat(outputs).index_select(0, self._back)

    def _lay_out_convolution(self, segments: list[Segment], taps: int, tokens: int, device: torch.device) -> None:
        """Put before each segment the last tokens of its prefix, or zeros where that is too short."""
        lead = taps - 1
        led = [np.r_[np.full(lead, tokens), segment.path][-(lead + segment.length) :] for segment in segments]
        self._with_leads = Copies.of(moved(torch.from_numpy(np.concatenate(led)), device), tokens + 1)
        earlier_leads = np.repeat(lead * np.arange(len(segments)), [segment.length for segment in segments])
        self._own_tokens = moved(torch.from_numpy(np.arange(tokens) + earlier_leads), device)


def _levels_of(segments: list[Segment], longest: int | None) -> list[list[TokenRun]]:
    """Cut the segments into runs, and list each run one level after the run that it continues."""
    before_segment = [
        int(segment.path[segment.prefix_length - 1]) if segment.prefix_length else None for segment in segments
    ]
    branching_points = np.array([token for token in before_segment if token is not None], np.int64)
    levels: list[list[TokenRun]] = []
    run_ending_at: dict[int | None, tuple[int, int]] = {None: (-1, 0)}  # its level, and its place in that
    for segment, before in zip(segments, before_segment, strict=True):
        depth, place = run_ending_at[before]
        for tokens in _cut(segment.path[segment.prefix_length :], branching_points, longest):
            depth += 1
            if depth == len(levels):
                levels.append([])
            levels[depth].append(TokenRun(tokens, parent=place))
            place = len(levels[depth]) - 1
            run_ending_at[int(tokens[-1])] = depth, place
    return levels


def _cut(tokens: np.ndarray, branching_points: np.ndarray, longest: int | None) -> Iterator[np.ndarray]:
    ends = np.flatnonzero(np.isin(tokens[:-1], branching_points)) + 1
    for start, stop in itertools.pairwise([0, *ends, len(tokens)]):
        step = longest or stop - start
        yield from (tokens[first : min(first + step, stop)] for first in range(start, stop, step))


def _with_zero_row(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])
