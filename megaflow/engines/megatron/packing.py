"""Lay a micro-batch out as one row of tokens, which holds each prefix of its rows once."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaflow.batch import Batch, Ragged, moved
from megaflow.models.flops import Work
from megaflow.packing.prefixes import Branch, model_inputs, prefix_tree, sharing_keys


class Segment(NamedTuple):
    """A run of the pack's tokens that attends causally to itself, and to all of its prefix.

    `path` has the pack's index of each token from the root of the tree to the segment's end. The last `length` of them
    are the segment's own. Those before are its prefix, which may lie in several earlier segments.
    """

    path: np.ndarray
    length: int

    @property
    def prefix_length(self) -> int:
        return len(self.path) - self.length


@dataclass(frozen=True)
class Pack:
    tokens: Tensor
    positions: Tensor
    segments: list[Segment]  # in the order of their own tokens
    predictors: Tensor  # for each trained response token, the index of the token before it
    labels: Tensor
    places: Tensor  # for each trained response token, its index among all the response tokens
    work: Work  # without the filler
    paths: list[np.ndarray]  # for each row, the index of each token that the model reads of it

    @classmethod
    def of(cls, batch: Batch, share_prompts: bool, multiple: int) -> "Pack":
        """Pack the rows. Filler brings the length to a `multiple`."""
        runs, segments, paths = _lay_out(model_inputs(batch), prefix_tree(sharing_keys(batch), share_prompts))
        places = batch["response_mask"].values.nonzero()[:, 0]
        work = Work(
            tokens=sum(segment.length for segment in segments),
            attended=sum(segment.length * (segment.prefix_length + segment.length / 2) for segment in segments),
            trained=len(places),
        )
        used = int(work.tokens)
        filler = -used % multiple if used else multiple
        if filler:
            runs.append(np.zeros(filler, np.int32))
            segments.append(Segment(np.arange(used, used + filler), filler))
        positions = [np.arange(segment.prefix_length, len(segment.path)) for segment in segments]
        return cls(
            tokens=torch.from_numpy(np.concatenate(runs)).long(),
            positions=torch.from_numpy(np.concatenate(positions)),
            segments=segments,
            predictors=_predictors(batch, paths, places),
            labels=batch["responses"].values[places].long(),
            places=places,
            work=work,
            paths=paths,
        )

    def part(self, own: slice) -> "Pack":
        """Return what one rank computes of the pack under context parallelism. Segments and paths stay whole."""
        is_own = (own.start <= self.predictors) & (self.predictors < own.stop)
        return replace(
            self,
            tokens=self.tokens[own],
            positions=self.positions[own],
            predictors=self.predictors[is_own] - own.start,
            labels=self.labels[is_own],
            places=self.places[is_own],
        )

    def to(self, device: torch.device) -> "Pack":
        tensors = {name: moved(field, device) for name, field in vars(self).items() if isinstance(field, Tensor)}
        return replace(self, segments=self.segments, work=self.work, paths=self.paths, **tensors)

    def by_response_token(self, outputs: Tensor, mask: Ragged) -> Ragged:
        """Lay the outputs at the trained positions out as the responses are, with 0 where the mask is off."""
        return mask.like(outputs.new_zeros(len(mask.values), *outputs.shape[1:]).index_copy(0, self.places, outputs))


def _lay_out(
    sequences: list[np.ndarray], tree: list[Branch]
) -> tuple[list[np.ndarray], list[Segment], list[np.ndarray]]:
    """Return the pack's runs of tokens, its segments, and each sequence's path through it.

    A sequence adds at most one segment, however often the tree branches along it. So attention never reads more keys
    than it would with nothing shared, and sharing even a short prefix pays.
    """
    runs = []
    segments: list[Segment] = []
    path = np.arange(0)
    paths = [path] * len(sequences)
    used = 0
    for row, shared in tree:
        own = sequences[row][shared:]
        extends_the_last = 0 < shared == len(path)
        path = np.concatenate([path[:shared], np.arange(used, used + len(own))])
        paths[row] = path
        runs.append(own)
        used += len(own)
        if extends_the_last:
            segments[-1] = Segment(path, segments[-1].length + len(own))
        elif len(own):
            segments.append(Segment(path, len(own)))
    return runs, segments, paths


def _predictors(batch: Batch, paths: list[np.ndarray], places: Tensor) -> Tensor:
    nothing = -1
    by_row = [np.arange(0)]
    for path, prompt, response in zip(paths, batch["prompts"].lengths, batch["responses"].lengths, strict=True):
        previous = np.concatenate([[nothing], path])
        by_row.append(previous[prompt : prompt + response])
    predictors = torch.from_numpy(np.concatenate(by_row))[places]
    if (predictors == nothing).any():
        raise ValueError("a row has an empty prompt and trains its first token, which nothing comes before to predict")
    return predictors
