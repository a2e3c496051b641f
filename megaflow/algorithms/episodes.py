"""See an agent's episodes as if each were one response, whatever its rows and the observations in them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from megaflow.algorithms.aggregation import Aggregation, Shares
from megaflow.batch import Batch, Ragged


class SampledTokens:
    """The tokens that each episode sampled, in the order of its turns. Episodes are in the order of `by_episode`."""

    def __init__(self, batch: Batch) -> None:
        mask: Ragged = batch["response_mask"]
        episodes = batch.rows_by("episode")
        episode_of_row = torch.empty(len(batch), dtype=torch.long)
        for number, rows in enumerate(episodes):
            episode_of_row[rows] = number
        # A flow may have kept only some of the columns. Then the rows' own order has to do.
        turns = batch.get("turns", mask.like(torch.where(mask.values, 0, -1))).values
        places = (turns >= 0).nonzero()[:, 0]
        places = places[turns[places].argsort(stable=True)]
        episode_of_token, order = mask.spread(episode_of_row)[places].sort(stable=True)
        self._batch = batch
        self._mask = mask
        self._episode_of_row = episode_of_row
        self._places = places[order]
        self._lengths = episode_of_token.bincount(minlength=len(episodes)).tolist()

    def gather(self, column: Ragged) -> Ragged:
        return Ragged(column.values[self._places], self._lengths)

    def as_responses(self) -> Batch:
        """Return a batch with a row for each episode, whose response is all that the episode sampled."""
        by_token = {
            name: self.gather(column)
            for name, column in self._batch.columns.items()
            if isinstance(column, Ragged) and name != "prompts" and column.lengths == self._mask.lengths
        }
        return self._batch.by_episode().join(**by_token)

    def scatter(self, column: Ragged) -> Ragged:
        """Put a value for each sampled token back in the rows. Every other token gets 0."""
        values = column.values.new_zeros(len(self._mask.values))
        return self._mask.like(values.index_copy(0, self._places, column.values))

    def in_rows(self, by_episode: Batch) -> Batch:
        """Return columns that were computed from `as_responses`, laid out as the rows are."""
        by_token = {name: self.scatter(c) for name, c in by_episode.columns.items() if isinstance(c, Ragged)}
        others = by_episode.only(*(name for name in by_episode.columns if name not in by_token))
        return others.select(self._episode_of_row.tolist()).join(**by_token)

    def trained_by_row(self) -> Tensor:
        """Return, for each row, how many tokens its episode trains."""
        return self.gather(self._mask).sum()[self._episode_of_row]


def as_responses(batch: Batch) -> Batch:
    """Return a row for each episode, whose response is all that the episode sampled."""
    return SampledTokens(batch).as_responses() if batch.has_agents else batch


def loss_by_episode(rows: Batch, loss: Callable[..., Shares], aggregate: Aggregation) -> Shares:
    """Compute a loss on some rows of episodes, whose other rows may be in other micro-batches."""
    return loss(rows, aggregate=replace(aggregate, episode_lengths=rows["episode_lengths"].values))
