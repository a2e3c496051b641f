"""Lay a micro-batch out as one row of tokens, with each shared prompt once."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.batch import Batch, Ragged, moved
from megaflow.data.balance import rows_by_prompt


class Segment(NamedTuple):
    """A run of tokens that attends causally to itself, and to all of its prefix, which is another segment."""

    start: int
    length: int
    prefix_start: int = 0
    prefix_length: int = 0


@dataclass(frozen=True)
class Pack:
    tokens: Tensor
    positions: Tensor
    segments: list[Segment]
    predictors: Tensor  # for each trained response token, the index of the token before it
    labels: Tensor
    places: Tensor  # for each trained response token, its index among all the response tokens

    @classmethod
    def of(cls, batch: Batch, share_prompts: bool, multiple: int) -> "Pack":
        """Pack the rows.

        A response's last token predicts nothing, so it stays out. Filler brings the length to a `multiple`.
        """
        prompts = batch["prompts"].rows()
        responses = batch["responses"].rows()
        runs: list[Tensor] = []
        segments: list[Segment] = []
        predictors = [torch.empty(0, dtype=torch.long)] * len(batch)

        def append(tokens: Tensor, *prefix: int) -> int:
            start = segments[-1].start + segments[-1].length if segments else 0
            if len(tokens):
                runs.append(tokens)
                segments.append(Segment(start, len(tokens), *prefix))
            return start

        for rows in rows_by_prompt(batch, share_prompts):
            prompt = prompts[rows[0]]
            is_alone = len(rows) == 1
            start = append(torch.cat([prompt, responses[rows[0]][:-1]]) if is_alone else prompt)
            for row in rows:
                own = start + len(prompt) if is_alone else append(responses[row][:-1], start, len(prompt))
                predictors[row] = torch.arange(own - 1, own - 1 + len(responses[row]))
                predictors[row][:1] = start + len(prompt) - 1
        used = sum(segment.length for segment in segments)
        append(torch.zeros(-used % multiple if used else multiple, dtype=torch.int32))

        places = batch["response_mask"].values.nonzero()[:, 0]
        return cls(
            tokens=torch.cat(runs).long(),
            positions=torch.cat([torch.arange(s.prefix_length, s.prefix_length + s.length) for s in segments]),
            segments=segments,
            predictors=torch.cat([torch.empty(0, dtype=torch.long), *predictors])[places],
            labels=batch["responses"].values[places].long(),
            places=places,
        )

    def to(self, device: torch.device) -> "Pack":
        tensors = {name: moved(field, device) for name, field in vars(self).items() if isinstance(field, Tensor)}
        return replace(self, segments=self.segments, **tensors)

    def by_response_token(self, outputs: Tensor, mask: Ragged) -> Ragged:
        """Lay the outputs at the trained positions out as the responses are, with 0 where the mask is off."""
        return mask.like(outputs.new_zeros(len(mask.values)).index_copy(0, self.places, outputs))
