"""The one data type that moves between groups: ragged token columns and per-row columns."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

TEMPERATURE = "temperature"  # a column: each row's log-probs are those of its logits divided by this
ROUTES = "routed_experts"  # a column: the experts that each token went to, as `data.routes` describes


def moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy a tensor to a device. A plain copy to a GPU would wait for all the work that is queued there."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _suits_numpy(tensor: Tensor) -> bool:
    """The driver's batches have up to billions of tokens. NumPy goes over them without an index for each."""
    return tensor.is_cpu and tensor.dim() == 1 and not tensor.requires_grad and tensor.dtype != torch.bfloat16


class Ragged:
    """Rows of different lengths, stored end to end."""

    def __init__(self, values: Tensor, lengths: Sequence[int]) -> None:
        if len(values) != sum(lengths):
            raise ValueError(f"{len(values)} values do not fill rows of {sum(lengths)} in all")
        self.values = values
        self.lengths = list(lengths)

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.int32) -> Ragged:
        return cls(torch.tensor([value for row in rows for value in row], dtype=dtype), [len(row) for row in rows])

    def __len__(self) -> int:
        return len(self.lengths)

    def rows(self) -> tuple[Tensor, ...]:
        return self.values.split(self.lengths) if self.lengths else ()

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self.rows()]

    def like(self, values: Tensor) -> Ragged:
        """Return other values in rows of the same lengths."""
        return Ragged(values, self.lengths)

    def spread(self, per_row: Tensor) -> Tensor:
        """Return each row's value, repeated for each of its tokens."""
        if _suits_numpy(per_row):
            return torch.from_numpy(np.repeat(per_row.numpy(), self.lengths))
        counts = moved(torch.tensor(self.lengths, dtype=torch.long), per_row.device)
        return per_row.repeat_interleave(counts, output_size=len(self.values))

    def sum(self) -> Tensor:
        if _suits_numpy(self.values):
            return self._sum_on_host()
        values = self.values.float() if self.values.dtype == torch.bool else self.values
        row_of_token = self.spread(torch.arange(len(self), device=values.device))
        return values.new_zeros(len(self)).index_add(0, row_of_token, values)

    def _sum_on_host(self) -> Tensor:
        values = self.values.numpy()
        rows = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
        if values.dtype == np.bool_:
            return torch.tensor([np.count_nonzero(values[start:end]) for start, end in rows], dtype=torch.float32)
        return torch.from_numpy(np.array([values[start:end].sum() for start, end in rows], values.dtype))

    def padded(self) -> Tensor:
        """Return a matrix, with zeros on the right."""
        return torch.nn.utils.rnn.pad_sequence(list(self.rows()), batch_first=True)

    def unpadded(self, matrix: Tensor) -> Ragged:
        """Take a matrix's values back into rows of these lengths, which undoes `padded`."""
        return self.like(matrix[torch.arange(matrix.shape[1]) < torch.tensor(self.lengths)[:, None]])

    def to(self, device: torch.device | str) -> Ragged:
        return self.like(moved(self.values, device))


type Column = Ragged | Tensor | list[Any]


class Batch:
    """Named columns over the same rows. No method changes a batch in place."""

    def __init__(self, **columns: Column) -> None:
        sizes = {name: len(column) for name, column in columns.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"columns differ in their number of rows: {sizes}")
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Any:
        if name not in self.columns:
            raise KeyError(f"the batch has no column {name!r}, only {', '.join(self.columns)}")
        return self.columns[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.columns.get(name, default)

    def listed(self, name: str, default: Any) -> list[Any]:
        """Return a column's values as a list. If there is no such column, each row gets the default."""
        column = self.get(name, [default] * len(self))
        return column if isinstance(column, list) else column.tolist()

    @property
    def has_agents(self) -> bool:
        """Say whether the rows are agents' trajectories, of which several may make up one episode."""
        return "episode" in self

    @property
    def is_scored(self) -> bool:
        """Say whether the rows have a reward's results."""
        return "verdict" in self

    @property
    def has_responses(self) -> bool:
        """Say whether the rows have been answered, by a model or in the data."""
        return "responses" in self

    @property
    def is_sampled(self) -> bool:
        """Say whether the rows have their sampler's log-probs."""
        return "rollout_log_probs" in self

    @property
    def has_routes(self) -> bool:
        """Say whether the rows have experts to replay."""
        return ROUTES in self

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the columns as arrays. Unpickling a tensor from a process with Megatron would import Megatron."""
        return {name: _as_arrays(column) for name, column in self.columns.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.columns = {name: _from_arrays(column) for name, column in state.items()}

    def join(self, *others: Batch | Future[Batch] | None, **columns: Column) -> Batch:
        """Add the columns of others, waiting for those still being computed. None adds nothing."""
        joined = dict(self.columns)
        for other in others:
            if other is not None:
                joined |= (other.result() if isinstance(other, Future) else other).columns
        return Batch(**joined | columns)

    def only(self, *names: str) -> Batch:
        return Batch(**{name: self[name] for name in names})

    def only_present(self, *names: str) -> Batch:
        """Return those of these columns that the batch has."""
        return Batch(**{name: column for name, column in self.columns.items() if name in names})

    def without(self, *names: str) -> Batch:
        return Batch(**{name: column for name, column in self.columns.items() if name not in names})

    def tensors(self) -> Batch:
        """Return the batch without its columns of Python objects, which no model reads."""
        return Batch(**{name: column for name, column in self.columns.items() if not isinstance(column, list)})

    def select(self, rows: Iterable[int]) -> Batch:
        return self.split([list(rows)])[0]

    def where(self, is_kept: Tensor) -> Batch:
        return self.select(is_kept.nonzero()[:, 0].tolist())

    def rows_by(self, name: str) -> list[list[int]]:
        """Return the rows with each value of a column, in the order in which the values first appear."""
        found: dict[Any, list[int]] = {}
        for row, value in enumerate(self.only(name).listed(name, None)):
            found.setdefault(value, []).append(row)
        return list(found.values())

    def by_episode(self) -> Batch:
        """Return the first row of each episode, so that each counts once. Without agents, every row is an episode."""
        return self.select(rows[0] for rows in self.rows_by("episode")) if self.has_agents else self

    def rows_by_episode(self) -> list[list[int]]:
        return self.rows_by("episode") if self.has_agents else [[row] for row in range(len(self))]

    def rows_by_group(self) -> list[list[int]]:
        """Return the rows that answer each prompt. If the batch does not say, each row stands alone."""
        return Batch(group=self.get("group", torch.arange(len(self)))).rows_by("group")

    def episode_ids(self) -> list[int]:
        """Return a number for each row, which only the rows of one episode share."""
        return self["episode"].tolist() if self.has_agents else list(range(len(self)))

    def split(self, parts: Sequence[Sequence[int]]) -> list[Batch]:
        """Return a batch for each list of rows. Each owns its storage, so it pickles at its own size."""
        pieces = {name: list(_split(column, parts)) for name, column in self.columns.items()}
        return [Batch(**{name: piece[part] for name, piece in pieces.items()}) for part in range(len(parts))]

    def repeat(self, times: int) -> Batch:
        """Return each row `times` times over, with the original's index in `group` and the copy's in `sample`."""
        group = torch.arange(len(self)).repeat_interleave(times)
        return self.select(group.tolist()).join(group=group, sample=torch.arange(times).repeat(len(self)))

    def at_temperature(self, temperature: float) -> Batch:
        """Return the batch with the temperature at which models compute its log-probs. Written text has 1."""
        return self.join(temperature=torch.full((len(self),), float(temperature)))

    def to(self, device: torch.device | str) -> Batch:
        return Batch(**{name: _on_device(column, device) for name, column in self.columns.items()})

    @staticmethod
    def merge(batches: Sequence[Batch], parts: Sequence[Sequence[int]]) -> Batch:
        """Put the rows back in the order that they had before `split`. Batches of empty parts are ignored."""
        filled = [batch for batch, part in zip(batches, parts, strict=True) if part] or batches[:1]
        return Batch.concatenate(filled).select(
            torch.tensor([row for part in parts for row in part]).argsort().tolist()
        )

    @staticmethod
    def concatenate(batches: Sequence[Batch]) -> Batch:
        """Put the batches' rows end to end. Those that have rows must have the same columns."""
        batches = [batch for batch in batches if len(batch)] or batches[:1]
        names = dict.fromkeys(name for batch in batches for name in batch.columns)
        if uneven := [name for name in names if not all(name in batch for batch in batches)]:
            raise ValueError(f"only some of the batches have the column(s) {', '.join(uneven)}")
        return Batch(**{name: _concatenate([batch[name] for batch in batches]) for name in names})


def _on_device(column: Column, device: torch.device | str) -> Column:
    if isinstance(column, Ragged):
        return column.to(device)
    return moved(column, device) if isinstance(column, Tensor) else column


class _Pickled(NamedTuple):
    """A tensor or a ragged column as integers of its own width, since NumPy lacks dtypes such as bf16."""

    bits: np.ndarray
    dtype: torch.dtype
    lengths: list[int] | None


def _as_arrays(column: Column) -> Any:
    if not isinstance(column, Ragged | Tensor):
        return column
    tensor = column.values if isinstance(column, Ragged) else column
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return _Pickled(bits.numpy(force=True), tensor.dtype, column.lengths if isinstance(column, Ragged) else None)


def _from_arrays(column: Any) -> Column:
    if not isinstance(column, _Pickled):
        return column
    tensor = torch.from_numpy(column.bits.copy()).view(column.dtype)  # Ray's arrays are read-only
    return tensor if column.lengths is None else Ragged(tensor, column.lengths)


def _split(column: Column, parts: Sequence[Sequence[int]]) -> Iterator[Column]:
    rows = column.rows() if isinstance(column, Ragged) else ()
    for part in parts:
        if isinstance(column, Ragged):
            values = torch.cat([column.values[:0], *(rows[row] for row in part)])
            yield Ragged(values, [column.lengths[row] for row in part])
        elif isinstance(column, Tensor):
            yield column[torch.tensor(part, dtype=torch.long)]
        else:
            yield [column[row] for row in part]


def _concatenate(columns: Sequence[Any]) -> Column:
    if isinstance(columns[0], Ragged):
        return Ragged(torch.cat([c.values for c in columns]), [length for c in columns for length in c.lengths])
    if isinstance(columns[0], Tensor):
        return torch.cat(list(columns))
    return [item for column in columns for item in column]
