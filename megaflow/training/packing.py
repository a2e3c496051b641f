"""Lay a micro-batch out as one row of tokens, with each shared prompt once."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megaflow.batch import Batch, Ragged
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

    @classmethod
    def of(cls, batch: Batch, share_prompts: bool, multiple: int, device: torch.device) -> "Pack":
        """A response's last token predicts nothing, so it stays out. Filler brings the length to a `multiple`."""
        prompts, responses = batch["prompts"].rows(), batch["responses"].rows()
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
            prompt, is_alone = prompts[rows[0]], len(rows) == 1
            start = append(torch.cat([prompt, responses[rows[0]][:-1]]) if is_alone else prompt)
            for row in rows:
                own = start + len(prompt) if is_alone else append(responses[row][:-1], start, len(prompt))
                predictors[row] = torch.arange(own - 1, own - 1 + len(responses[row]))
                predictors[row][:1] = start + len(prompt) - 1
        used = sum(segment.length for segment in segments)
        append(torch.zeros(-used % multiple if used else multiple, dtype=torch.int32))

        trained = batch["response_mask"].values
        return cls(
            tokens=torch.cat(runs).to(device, torch.long),
            positions=torch.cat([torch.arange(s.prefix_length, s.prefix_length + s.length) for s in segments]).to(
                device
            ),
            segments=segments,
            predictors=torch.cat([torch.empty(0, dtype=torch.long), *predictors])[trained].to(device),
            labels=batch["responses"].values[trained].to(device, torch.long),
        )


def by_response_token(outputs: Tensor, mask: Ragged) -> Ragged:
    """Outputs at the trained positions as rows that line up with the responses, with 0 where the mask is off."""
    return mask.like(outputs.new_zeros(len(mask.values)).masked_scatter(mask.values, outputs))
